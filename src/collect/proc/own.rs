//! This process's own usage, which even an app may ask for.

use super::UsageStream;
use crate::collect::source::{Now, Source, Usage};
use crate::kernel::clock;
use crate::plan::{Fallback, Findings, Wanted};
use crate::trace::journal::{Journal, StreamId};
use crate::trace::proto;

struct OwnUsage {
    wanted: Vec<Wanted>,
    stream: Option<UsageStream>,
}

pub fn plan(fallbacks: Vec<Fallback>, findings: &mut Findings) -> Box<dyn Source> {
    Box::new(OwnUsage { wanted: super::grant(fallbacks, proto::Source::Rusage, findings), stream: None })
}

fn read() -> Usage {
    // SAFETY: all zeros is a valid rusage, and the call only fills it in.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    Usage { cpu_ns: clock::process_cpu_ns() as i64, ..Usage::from(&usage) }
}

impl Source for OwnUsage {
    fn describe(&self) -> Vec<String> {
        super::describe("getrusage", &self.wanted)
    }

    fn start(&mut self, now: Now, journal: &mut Journal) {
        let whose =
            proto::Stream { source: proto::Source::Rusage.into(), pid: Some(std::process::id()), ..Default::default() };
        self.stream = Some(UsageStream::define(&self.wanted, whose, now.ns, read(), journal));
    }

    fn period_ns(&self) -> Option<u64> {
        Some(self.wanted[0].period_ns)
    }

    fn sample(&mut self, now: Now, journal: &mut Journal) {
        if let Some(stream) = &mut self.stream {
            stream.write(&self.wanted, now.ns, read(), journal);
        }
    }

    fn sampled_streams(&self, streams: &mut Vec<StreamId>) {
        streams.extend(self.stream.as_ref().map(|stream| stream.id));
    }
}
