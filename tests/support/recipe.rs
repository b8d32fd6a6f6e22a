//! The commands of the pages in `docs/recipes`, so that tests run what users read.

use std::path::Path;
use std::process::Command;

/// The page's `sh` blocks, in order.
pub fn blocks(page: &str) -> Vec<String> {
    let text = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/recipes").join(page)).unwrap();
    text.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0.to_owned()).collect()
}

/// Makes `shell`, which is `sh`, run a block with the `coretap` under test on its `PATH`.
pub fn run_in<'a>(shell: &'a mut Command, folder: &Path, block: &str) -> &'a mut Command {
    let programs = Path::new(super::HOST).parent().unwrap();
    shell.current_dir(folder).arg("-ec").arg(format!("PATH=$0:$PATH\n{block}")).arg(programs)
}
