//! Where a trace is read from.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::error::{Context, Result};

/// `-` is stdin.
pub fn open(path: &Path) -> Result<Box<dyn Read + Send>> {
    if path == Path::new("-") {
        return Ok(Box::new(io::stdin()));
    }
    Ok(Box::new(File::open(path).context(format_args!("cannot read {}", path.display()))?))
}

/// What to call the input in a message.
pub fn name(path: &Path) -> String {
    if path == Path::new("-") { "stdin".to_owned() } else { path.display().to_string() }
}
