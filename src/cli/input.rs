//! Where a trace is read from.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::error::{Context, Result};
use crate::series::{Decoder, Visitor};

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

/// Feeds `visitor` a trace, and says on stderr what is missing from it.
pub fn read(paths: &[impl AsRef<Path>], visitor: &mut impl Visitor) -> Result<()> {
    paths.iter().try_for_each(|path| {
        let path = path.as_ref();
        Decoder::warning_of(name(path)).read(open(path)?, visitor).context(name(path))
    })
}
