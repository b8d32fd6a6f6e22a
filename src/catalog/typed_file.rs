//! Reads the files that people type: lists of events and of metrics.

use std::fs::File;
use std::io::Read;

const MAX_BYTES: u64 = 1 << 20;

/// Calls `take` with each line that says something, without its comment or outer spaces.
/// An error from `take` comes back with the file and line in front.
pub fn for_each_line(path: &str, mut take: impl FnMut(&str) -> Result<(), String>) -> Result<(), String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {path}: {error}"))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(format!("{path} is larger than the limit of 1 MiB"));
    }
    // Lossy, so that a comment in a legacy encoding does no harm.
    let text = String::from_utf8_lossy(&bytes);
    for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r'])) {
        let content = line.split('#').next().unwrap_or_default();
        let content = content.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        let outcome = match content {
            "" => Ok(()),
            _ if content.contains(['\0', char::REPLACEMENT_CHARACTER]) => {
                Err("this is not UTF-8 text; save the file as UTF-8".to_owned())
            }
            _ => take(content),
        };
        outcome.map_err(|cause| format!("{path}:{number}: {cause}"))?;
    }
    Ok(())
}
