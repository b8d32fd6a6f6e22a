//! The flags that say what to record, shared by `record`, `stat` and `live`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use crate::catalog::{Selection, metrics};
use crate::error::{Error, Result};
use crate::trace::proto::HostClock;
use crate::units;

#[derive(clap::Args, Clone, Debug, Default)]
pub struct RecordFlags {
    /// Events: ids, ranges, names, groups, metrics or @FILE, each with an optional @PERIOD [default: freq,mem,sw,ipc]
    #[arg(short, long, value_name = "LIST")]
    pub events: Vec<String>,
    /// Time between samples [default: 100ms]
    #[arg(short, long, value_name = "PERIOD", value_parser = units::parse_period, allow_hyphen_values = true)]
    pub interval: Option<Duration>,
    /// Stop after this long [default: at a signal, or when the target ends]
    #[arg(short, long, value_name = "TIME", value_parser = units::parse_duration, allow_hyphen_values = true)]
    pub duration: Option<Duration>,
    /// Count the whole system, also while a command runs [default without a target]
    #[arg(short, long, conflicts_with_all = ["pid", "app"])]
    pub all_cpus: bool,
    /// Count a running process, with its threads and children
    #[arg(short, long, value_parser = clap::value_parser!(u32).range(1..=i32::MAX as i64), conflicts_with = "app")]
    pub pid: Option<u32>,
    /// Count an Android app's processes, as they start and restart
    #[arg(long, value_name = "PKG", value_parser = parse_package)]
    pub app: Option<String>,
    /// Stop the app, and start it cold once counting has begun
    #[arg(long, requires = "app")]
    pub launch: bool,
    /// Keep a target's threads apart
    #[arg(long, conflicts_with = "all_cpus")]
    pub per_thread: bool,
    /// Keep a target's counts apart by CPU
    #[arg(long)]
    pub per_cpu: bool,
    /// Use at most N hardware counters at once on each PMU
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub counters: Option<u32>,
    /// Rerun the command until every event has been counted without scaling
    #[arg(long, requires = "command")]
    pub passes: bool,
    /// Run the command N times, for a mean and its error
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100_000), requires = "command")]
    pub repeat: Option<u32>,
    /// Define a metric, and count its operands
    #[arg(long, value_name = "NAME=EXPR|@FILE")]
    pub metric: Vec<String>,
    /// Fail if any event cannot be had
    #[arg(long)]
    pub strict: bool,
    /// Keep the recorder on this CPU, off the cores under test
    #[arg(long, value_name = "CPU")]
    pub pin: Option<u32>,
    /// Always read counters from the recorder, never letting the kernel sample them
    #[arg(long)]
    pub poll: bool,
    /// Read proc/ and sys/ under DIR
    #[arg(long, value_name = "DIR")]
    pub root: Option<PathBuf>,
    /// Print no summary
    #[arg(short, long)]
    pub quiet: bool,
    /// OFFSET_NS,UNCERTAINTY_NS,DEVICE, from the host that started this agent
    #[arg(long, hide = true, value_parser = parse_host_clock, allow_hyphen_values = true)]
    pub host_clock: Option<HostClock>,
    /// A command to run and count, with its children
    #[arg(trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

impl RecordFlags {
    pub fn selection(&self) -> Result<Selection> {
        if self.per_thread && self.pid.is_none() && self.app.is_none() && self.command.is_empty() {
            return Err(Error::usage("--per-thread needs a target: -p PID, --app PKG or -- CMD"));
        }
        metrics::parse_definitions(&self.metric)
            .and_then(|metrics| Selection::parse(&self.events, metrics))
            .map_err(Error::usage)
    }

    /// These flags for an agent elsewhere, with files already read. The command is left to the caller.
    pub fn to_args(&self) -> Result<Vec<String>> {
        let selection = self.selection()?;
        let nanoseconds = |time: Duration| format!("{}ns", time.as_nanos());
        let number = |number: u32| number.to_string();
        let clock = |clock: &HostClock| format!("{},{},{}", clock.offset_ns, clock.uncertainty_ns, clock.device);
        let valued = [
            ("events", Some(selection.to_list())),
            ("interval", self.interval.map(nanoseconds)),
            ("duration", self.duration.map(nanoseconds)),
            ("pid", self.pid.map(number)),
            ("app", self.app.clone()),
            ("counters", self.counters.map(number)),
            ("repeat", self.repeat.map(number)),
            ("pin", self.pin.map(number)),
            ("root", self.root.as_ref().map(|root| root.display().to_string())),
            ("host-clock", self.host_clock.as_ref().map(clock)),
        ];
        let switches = [
            ("all-cpus", self.all_cpus),
            ("launch", self.launch),
            ("per-thread", self.per_thread),
            ("per-cpu", self.per_cpu),
            ("passes", self.passes),
            ("strict", self.strict),
            ("poll", self.poll),
            ("quiet", self.quiet),
        ];
        Ok((valued.into_iter().filter_map(|(flag, value)| Some(format!("--{flag}={}", value?))))
            .chain(selection.metrics.iter().map(|metric| format!("--metric={}", metric.definition())))
            .chain(switches.iter().filter(|(_, set)| *set).map(|(flag, _)| format!("--{flag}")))
            .collect())
    }
}

pub(super) fn parse_package(text: &str) -> std::result::Result<String, &'static str> {
    let valid = text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._".contains(c));
    valid
        .then(|| text.to_owned())
        .ok_or("a package name is letters, digits, dots and underscores, as in com.example.app")
}

fn parse_host_clock(text: &str) -> std::result::Result<HostClock, &'static str> {
    let mut parts = text.splitn(3, ',');
    let mut parse = || {
        let (offset_ns, uncertainty_ns) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
        Some(HostClock { offset_ns, uncertainty_ns, device: parts.next()?.to_owned() })
    };
    parse().ok_or("expected OFFSET_NS,UNCERTAINTY_NS,DEVICE")
}
