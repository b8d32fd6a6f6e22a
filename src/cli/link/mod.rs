//! The agent's end of a link to a host, and recordings that outlive it.

#[cfg(collector)]
mod detached;
mod pulled;
#[cfg(collector)]
mod recorder;
#[cfg(collector)]
mod relay;

use std::path::PathBuf;
use std::time::Duration;

#[cfg(collector)]
pub use detached::{pull, stop};
#[cfg(feature = "host")]
pub use pulled::store_at;
#[cfg(collector)]
pub use recorder::record;

use super::flags::RecordFlags;
use crate::error::{Error, Result};
use crate::units;

pub const STOP_EXAMPLES: &str = "Example:
  coretap record --adb --detach -i 1s
  coretap stop --adb && coretap pull --adb -o night.ctap";

pub const PULL_EXAMPLES: &str = "A recording that has ended is removed from the device, and one that runs goes on.

Example:
  coretap pull --adb -o night.ctap";

#[derive(clap::Args, Clone, Debug, Default)]
pub struct LinkFlags {
    /// Leave the recording running on its own, for `stop` and `pull`
    #[arg(long, conflicts_with_all = ["output", "dry_run", "linger", "spool"])]
    pub detach: bool,
    /// How long to go on recording when the link to a device is lost [default: 10m]
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration, allow_hyphen_values = true)]
    pub linger: Option<Duration>,
    /// How much the device stores meanwhile. Past it, rows are thinned and the gap is marked [default: 64M]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    pub spool: Option<u64>,
    /// Be the recorder of the run in this folder
    #[arg(long, hide = true)]
    serve: Option<PathBuf>,
}

impl LinkFlags {
    /// Whether the recording is to outlive whoever started it.
    pub fn wanted(&self) -> bool {
        self.detach || self.serve.is_some()
    }

    /// Refuses what means something only when a host asks for it.
    pub fn check_local(&self, flags: &RecordFlags) -> Result<()> {
        let given = [("launch", flags.launch), ("linger", self.linger.is_some()), ("spool", self.spool.is_some())];
        match given.into_iter().find(|&(_, is_given)| is_given && self.serve.is_none()) {
            Some((flag, _)) => {
                Err(Error::usage(format!("--{flag} is for a device that coretap reaches with --adb or --ssh")))
            }
            None => Ok(()),
        }
    }

    /// These flags for an agent elsewhere.
    #[cfg(feature = "host")]
    pub fn to_args(&self) -> Vec<String> {
        let linger = self.linger.map(|linger| format!("--linger={}ns", linger.as_nanos()));
        let spool = self.spool.map(|bytes| format!("--spool={bytes}"));
        [self.detach.then(|| "--detach".to_owned()), linger, spool].into_iter().flatten().collect()
    }
}

#[derive(clap::Args, Debug)]
pub struct StopArgs {
    /// The recording, if there are several
    pub id: Option<String>,
}

#[derive(clap::Args, Debug)]
pub struct PullArgs {
    /// The recording, if there are several
    pub id: Option<String>,
    /// The trace, or - for stdout. One that a lost link cut short is completed; any other becomes FILE.old [default: trace.ctap]
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

/// The agent's further commands.
#[derive(clap::Subcommand, Debug)]
pub enum Command {
    /// End a detached recording
    #[command(after_help = STOP_EXAMPLES)]
    Stop(StopArgs),
    /// Fetch a detached recording, or the rest of an interrupted one
    #[command(after_help = PULL_EXAMPLES)]
    Pull(PullArgs),
    /// Speak with a host on stdin and stdout
    #[command(hide = true)]
    Link,
}

#[cfg(collector)]
pub fn run(command: &Command) -> Result<u8> {
    match command {
        Command::Stop(args) => stop(args),
        Command::Pull(args) => pull(args),
        Command::Link => relay::run(),
    }
}

#[cfg(not(collector))]
pub fn run(_: &Command) -> Result<u8> {
    Err(super::needs_linux())
}

#[cfg(not(collector))]
pub fn stop(_: &StopArgs) -> Result<u8> {
    Err(super::needs_linux())
}

#[cfg(not(collector))]
pub fn pull(_: &PullArgs) -> Result<u8> {
    Err(super::needs_linux())
}
