//! `report`

pub mod out;
pub mod view;

use std::path::PathBuf;

use self::view::{QueryFlags, View, ViewFlags};
use super::input;
use crate::error::{Error, Result};

pub const EXAMPLES: &str = "Examples:
  coretap report trace.ctap --by cluster
  coretap report trace.ctap --from 2s --to 5s -I 500ms
  coretap report trace.ctap --metric 'cpi=cycles/instructions' --json
  coretap report trace.ctap --html report.html";

#[derive(clap::Args, Debug)]
pub struct Args {
    /// The trace, or - for stdin. An app's trace and an agent's trace of that app are joined
    #[arg(value_name = "FILE", required = true, num_args = 1..=2)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    query: QueryFlags,
    #[command(flatten)]
    view: ViewFlags,
}

pub fn run(args: &Args) -> Result<u8> {
    if args.files.len() > 1 && args.view.every.is_some() {
        return Err(Error::usage(
            "joined traces are not split into intervals: give -I one trace, or use --from and --to",
        ));
    }
    let mut view = View::new(&args.view, args.query.to_query()?, &args.files, out::Stream::Stdout)?;
    let outcome = input::read(&args.files, &mut view.visitor);
    view.finish(outcome).map(|()| 0)
}
