//! `decode`

pub mod target;

use std::path::PathBuf;

use self::target::Target;
use super::input;
use crate::error::{Context, Result};
use crate::export::text::{Lines, Syntax};
use crate::values::flatten::{Flattener, Mode};

pub const EXAMPLES: &str = "Examples:
  coretap decode trace.ctap > trace.csv
  coretap record -o - | coretap decode - --format jsonl --values rate";

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Format {
    /// One row a value
    Csv,
    /// One JSON object a value
    Jsonl,
}

#[derive(clap::Args, Debug)]
pub struct Args {
    /// The trace; `-` reads stdin as it arrives. An app's trace and an agent's trace of that app are joined
    #[arg(value_name = "FILE", required = true, num_args = 1..=2)]
    files: Vec<PathBuf>,
    /// What to write
    #[arg(long, default_value = "csv", ignore_case = true)]
    format: Format,
    /// What a counter's rows hold
    #[arg(long, default_value = "delta", ignore_case = true)]
    values: Mode,
    /// Write to this file instead of stdout
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<u8> {
    let mut target = Target::new(args.output.as_deref(), &args.files)?;
    let outcome = export(args, &mut target);
    target.finish(outcome).map(|()| 0)
}

fn export(args: &Args, target: &mut Target) -> Result<()> {
    let syntax = if args.format == Format::Csv { Syntax::Csv } else { Syntax::JsonLines };
    let mut rows = Flattener::new(Lines::new(target, syntax), args.values);
    input::read(&args.files, &mut rows)?;
    rows.table.finish().context("cannot finish the export")
}
