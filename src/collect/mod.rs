//! Turns a request into a running recording: sources fill a journal, and the sampler sends it to a sink.

#[cfg(test)]
mod allocation_test;
pub mod boot;
mod counters;
mod families;
pub mod ftrace;
mod meminfo;
mod prepare;
mod proc;
mod recording;
mod sampler;
mod sink;
mod source;
mod sysfs;
#[cfg(test)]
mod tests;
mod verdicts;

pub use families::{Family, Frequencies};
pub use prepare::Prepared;
pub use recording::Recording;
pub use sampler::Ending;
pub use sink::{Plain, Sink};
pub use source::{FLUSH_NS, Now, Source, Usage};
pub use verdicts::{Verdict, judge};
