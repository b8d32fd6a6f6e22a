//! Compiles `proto/` with protox, so that building needs no `protoc`.

use std::error::Error;
use std::fs;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut schemas = fs::read_dir("proto")?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    schemas.retain(|path| path.extension().is_some_and(|extension| extension == "proto"));
    schemas.sort();
    prost_build::Config::new()
        .boxed(".coretap.Record.body.header")
        .compile_fds(protox::compile(schemas, ["proto"])?)?;

    // `cfg(collector)`: the target has a Linux kernel to record. Elsewhere only the host side is built.
    println!("cargo::rustc-check-cfg=cfg(collector)");
    if matches!(std::env::var("CARGO_CFG_TARGET_OS")?.as_str(), "linux" | "android") {
        println!("cargo::rustc-cfg=collector");
    }
    Ok(())
}
