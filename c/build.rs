//! Gives the shared library the name that it is installed under.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libfarleaf.so.0");
    // Its background thread outlives every client, so `dlclose` must leave the code mapped.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
