//! What a newcomer reads first.

mod support;

use std::fs;
use std::path::Path;
use std::process::Command;

use support::{AGENT, HOST};

/// Checks a command's help and that of each command under it, and gives their number.
fn check_help(program: &str, command: &[&str]) -> usize {
    let help = String::from_utf8(Command::new(program).args(command).arg("--help").output().unwrap().stdout).unwrap();
    let example = help.split_once("\nExample").map_or("", |(_, example)| example);
    assert!(example.contains("coretap"), "{program} {command:?} has no example:\n{help}");
    let listed =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).map_while(|line| line.split_whitespace().next());
    1 + listed
        .filter(|name| *name != "help")
        .map(|name| check_help(program, &[command, &[name]].concat()))
        .sum::<usize>()
}

#[test]
fn every_help_has_an_example() {
    assert!(check_help(HOST, &[]) > 15 && check_help(AGENT, &[]) > 4);
}

#[test]
fn every_page_is_linked_from_the_readme_and_every_link_leads_somewhere() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let readme = fs::read_to_string(root.join("README.md")).unwrap();
    let in_docs = ["docs", "docs/recipes"].into_iter().flat_map(|folder| fs::read_dir(root.join(folder)).unwrap());
    let pages: Vec<_> = in_docs
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|ending| ending == "md"))
        .collect();
    for page in &pages {
        assert!(readme.contains(page.strip_prefix(root).unwrap().to_str().unwrap()), "{page:?}");
    }
    for page in pages.iter().chain([&root.join("README.md")]) {
        for link in
            fs::read_to_string(page).unwrap().split("](").skip(1).map(|rest| rest.split([')', '#']).next().unwrap())
        {
            assert!(
                link.starts_with("https:") || page.parent().unwrap().join(link).exists(),
                "{page:?} links to {link}"
            );
        }
    }
}
