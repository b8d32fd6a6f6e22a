//! Records CPU frequency, perf counters and memory on Android and Linux, and reads the traces back.

// Each smaller build leaves some shared code dead. The default build on Linux still finds code that nothing uses.
#![cfg_attr(not(all(feature = "host", collector)), allow(dead_code, unused_imports))]

mod catalog;
#[cfg(feature = "agent")]
mod cli;
mod error;
mod keep;
#[cfg(feature = "agent")]
mod link;
mod request;
mod series;
mod trace;
mod units;
mod values;

#[cfg(collector)]
mod app;
#[cfg(collector)]
mod collect;
#[cfg(all(collector, any(feature = "capi", test)))]
mod ffi;
#[cfg(collector)]
mod kernel;
#[cfg(collector)]
mod machine;
#[cfg(collector)]
mod plan;

#[cfg(feature = "host")]
mod analysis;
#[cfg(feature = "host")]
mod export;
#[cfg(all(test, feature = "host"))]
mod fuzz;
#[cfg(feature = "host")]
mod present;
#[cfg(feature = "host")]
mod remote;

#[cfg(collector)]
pub use app::{Recording, Section, counter, mark, section};
pub use error::Error;
pub use request::Request;
pub use series::Status;
pub use values::*;

/// The programs' entry points. They are no part of the library's interface.
#[doc(hidden)]
pub mod programs {
    #[cfg(feature = "agent")]
    pub use crate::cli::agent::main as agent;
    #[cfg(feature = "host")]
    pub use crate::cli::host::main as host;
}
