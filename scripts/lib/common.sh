# shellcheck shell=bash
#
# What the scripts share. They source this from the top of the checkout.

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
