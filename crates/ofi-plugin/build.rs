//! libfabric unloads its providers at exit, when a progress thread may still run.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
