# shellcheck shell=bash
#
# What the scripts share. They source this from the top of the checkout.

# An ordinary user's PATH may lack iproute2's programs.
PATH=$PATH:/usr/sbin:/sbin

# What the `rdma` feature needs in order to build.
rdma_build_packages=(build-essential cmake libclang-dev)

say() { printf '== %s\n' "$*" >&2; }
die() { say "$@"; exit 1; }

# as_root COMMAND...: runs COMMAND as root, through sudo if need be.
as_root() {
    if ((EUID == 0)); then
        "$@"
    elif type -P sudo >/dev/null; then
        sudo "$@"
    else
        die "this needs root, and there is no sudo: $*"
    fi
}

# need_packages NAME...: installs those of the Debian packages that are missing.
need_packages() {
    local name missing=()
    if ! type -P dpkg-query >/dev/null; then
        say "this is not Debian, so install these yourself if a step fails: $*"
        return
    fi
    for name; do
        [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$name" 2>/dev/null) == installed* ]] ||
            missing+=("$name")
    done
    ((${#missing[@]})) || return 0
    say "installing Debian packages: ${missing[*]}"
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

# cargo_test ARGUMENT...: every run uses the same packages and features, so the tests build once.
cargo_test() {
    need_packages "${rdma_build_packages[@]}"
    cargo test --locked --workspace --features rdma "$@"
}

# test_binary NAME: builds the tests, and prints the path of one of their programs.
test_binary() {
    cargo_test --no-run --quiet --message-format json-render-diagnostics |
        grep -o "\"executable\":\"[^\"]*/deps/$1-[0-9a-f]*\"" | cut -d '"' -f 4
}

# some_tests PROGRAM ARGUMENT...: runs the tests that the arguments select, and fails if none are.
some_tests() {
    [[ $("$@" --list) == *': test'* ]] || { echo "no test matches: $*" >&2; return 1; }
    "$@"
}

# need_lists NAME: fetches the package lists if they lack one that is to be downloaded, not installed.
need_lists() {
    apt-cache show "$1" >/dev/null 2>&1 || as_root apt-get update -qq
}

need_guest() {
    need_packages qemu-system-x86 ibverbs-providers iproute2 memcached xz-utils
    need_lists linux-image-amd64
}

# in_guest [OPTION]... -- COMMAND...: runs a command, or a function of these scripts, in the
# Soft-RoCE guest. A pool file for RDMA must be on tmpfs, so temporary files go there.
in_guest() {
    local options=()
    while [[ $1 != -- ]]; do options+=("$1"); shift; done
    FARLEAF_TEST_FABRIC=rdma scripts/softroce-vm "${options[@]}" -- \
        env TMPDIR=/dev/shm bash -ec "$(declare -f); \"\$@\"" - "${@:2}"
}
