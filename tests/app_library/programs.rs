//! Builds C programs against a build of libcoretap.so.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

pub fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

#[track_caller]
pub fn dist(path: &str) -> PathBuf {
    let path = project("target/dist").join(path);
    assert!(path.exists(), "{} is missing: run `android/build.sh app`", path.display());
    path
}

#[track_caller]
pub fn compile(compiler: &str, folder: &Path, source: &str, arguments: &[&str]) {
    let mut command = Command::new(compiler);
    command.current_dir(folder).args(["-O1", "-Wall", "-Wextra", "-Werror", "-I"]).arg(project("android/include"));
    let output = command.arg(project(source)).args(arguments).output().unwrap();
    assert!(output.status.success(), "{source}: {}", String::from_utf8_lossy(&output.stderr));
}

/// Fills `folder` with `library`, the example `sections` and the test program `steps`.
pub fn build(compiler: &str, folder: &Path, library: &Path) {
    fs::copy(library, folder.join("libcoretap.so")).unwrap();
    let link = ["-pthread", "./libcoretap.so", "-Wl,-rpath,$ORIGIN,--allow-shlib-undefined,--disable-new-dtags", "-o"];
    compile(compiler, folder, "android/examples/sections.c", &[&link[..], &["sections"]].concat());
    compile(compiler, folder, "tests/app_library/c/steps.c", &[&link[..], &["steps"]].concat());
}

/// The same for an Android build. The programs need `LD_PRELOAD=FOLDER/libc.so`.
pub fn build_over_glibc(compiler: &str, folder: &Path, abi: &str) {
    build(compiler, folder, &dist(&format!("jni/{abi}/libcoretap.so")));
    compile(compiler, folder, "tests/app_library/c/bionic.c", &["-shared", "-fPIC", "-o", "libc.so"]);
    for name in ["libdl.so", "liblog.so"] {
        std::os::unix::fs::symlink("libc.so", folder.join(name)).unwrap();
    }
}
