# shellcheck shell=bash
#
# What the scripts for the Python package and the C library share.

# shellcheck source=scripts/lib/common.sh
. scripts/lib/common.sh

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
work=$(mktemp -d)
server=
cleanup() {
    [[ -z $server ]] || kill "$server" 2>/dev/null || true
    rm -rf "$work"
}
trap cleanup EXIT
unset FARLEAF_URL FARLEAF_SECRET_FILE

# Builds both into target/debug, on the very libraries that `cargo_test` builds. Asking for an
# example is what makes cargo choose the features that the tests have.
build_bindings() {
    need_packages "${rdma_build_packages[@]}"
    cargo build --locked --workspace --features rdma --target-dir "$target" \
        --lib --bin memory-server --example rust_get
}

# need_venv FOLDER [ARGUMENT]...: makes a Python environment if there is none, and installs into it.
need_venv() {
    python3 -c 'import ensurepip' 2>/dev/null || need_packages python3-venv
    [[ -x $1/bin/pip ]] || python3 -m venv "$1"
    (($# == 1)) || "$1/bin/pip" install --quiet --disable-pip-version-check "${@:2}"
}

# install_c FOLDER: installs the C library that cargo built there, for compilers and programs to find.
install_c() {
    need_packages build-essential pkgconf
    make --silent -C c install BUILT="$1" PREFIX=/opt/farleaf DESTDIR="$work"
    local prefix=$work/opt/farleaf
    export PKG_CONFIG_PATH=$prefix/lib/pkgconfig CMAKE_PREFIX_PATH=$prefix LD_LIBRARY_PATH=$prefix/lib
}

# compile_c ARGUMENT...: compiles against the installed library, with every warning an error.
compile_c() {
    local flags
    read -ra flags <<<"$(pkg-config --cflags --libs farleaf)"
    cc -Wall -Wextra -Werror "$@" "${flags[@]}"
}

# run_steps DEFAULTS [STEP]...: runs the caller's step_ functions that are named, or the default ones.
run_steps() {
    local step steps=("${@:2}")
    ((${#steps[@]})) || read -ra steps <<<"$1"
    for step in "${steps[@]}"; do
        case $step in -h | --help) usage; exit ;; esac
        declare -F "step_$step" >/dev/null || { usage >&2; exit 2; }
    done
    for step in "${steps[@]}"; do "step_$step"; done
}
