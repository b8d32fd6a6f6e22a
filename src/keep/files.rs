//! The names of a kept recording's files, which never replace one another.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

pub const SEGMENT_SUFFIX: &str = ".ctap";

pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// The first of `NAME-1.EXT`, `NAME-2.EXT` and so on that is past all that exist.
pub fn next_numbered(path: &Path) -> PathBuf {
    let text = |part: Option<&std::ffi::OsStr>| part.unwrap_or_default().to_string_lossy().into_owned();
    let stem = text(path.file_stem()) + "-";
    let extension = path.extension().map(|extension| format!(".{}", text(Some(extension)))).unwrap_or_default();
    let names = fs::read_dir(folder_of(path)).into_iter().flatten().flatten().map(|entry| entry.file_name());
    let numbers =
        names.filter_map(|name| name.to_str()?.strip_prefix(&stem)?.strip_suffix(&extension)?.parse::<u32>().ok());
    path.with_file_name(format!("{stem}{}{extension}", u64::from(numbers.max().unwrap_or(0)) + 1))
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Renames a regular file to `FILE.old`.
pub fn set_aside(path: &Path) -> io::Result<()> {
    if !fs::symlink_metadata(path).is_ok_and(|existing| existing.is_file()) {
        return Ok(());
    }
    let old = with_suffix(path, ".old");
    fs::rename(path, &old).map_err(|error| {
        io::Error::new(error.kind(), format!("cannot move the earlier file to {}: {error}", old.display()))
    })
}

/// Where a ring on disk is until it ends and becomes `path`.
pub fn ring_folder(path: &Path) -> PathBuf {
    with_suffix(path, ".ring")
}

/// Oldest first. One after another they are a trace.
pub fn segments_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut segments = std::collections::BTreeMap::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name();
        let number = name.to_str().and_then(|name| name.strip_suffix(SEGMENT_SUFFIX)?.parse::<u64>().ok());
        segments.extend(number.map(|number| (number, folder.join(name))));
    }
    Ok(segments.into_values().collect())
}
