//! Decides how perf will count: which events can be had where, and in which groups.

mod findings;
mod hardware;
mod offers;
mod pack;
mod refusals;
mod software;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use findings::{Findings, Refused, Wanted};
pub use hardware::{free_counters, judge_hardware, plan_hardware, plan_passes};
pub use refusals::unreadable;
pub use software::{Fallback, plan_software};

use crate::kernel::group::Member;
use crate::kernel::{Counter, Kernel, Place};
use crate::machine::Machine;
use crate::machine::processes::Targets;
use crate::request::{Request, Scope};

const ANDROID_SHELL_UID: u32 = 2000;

/// All that sources are planned and opened from.
#[derive(Clone)]
pub struct Context {
    pub kernel: Arc<dyn Kernel>,
    pub machine: Machine,
    pub request: Arc<Request>,
    targets: Arc<Mutex<Targets>>,
    /// Only find out; claim nothing that others could notice.
    pub dry: bool,
}

impl Context {
    pub fn new(kernel: Arc<dyn Kernel>, request: Request, dry: bool) -> Context {
        let machine = Machine::discover(&request.root);
        let targets = Arc::new(Mutex::new(Targets::new(&machine.root, &request.scope)));
        Context { kernel, machine, request: Arc::new(request), targets, dry }
    }

    pub fn targets(&self) -> MutexGuard<'_, Targets> {
        self.targets.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline(always)]
    pub fn is_system_wide(&self) -> bool {
        matches!(self.request.scope.as_built(), Scope::System)
    }

    /// A trial cannot show that a command will lose its counters.
    fn check_target(&self) -> std::io::Result<()> {
        if self.request.changes_user { Err(std::io::ErrorKind::PermissionDenied.into()) } else { Ok(()) }
    }

    /// For perf's software events and tracepoints, whose CPUs and ids mean nothing in a copy of another machine.
    pub fn of_running_kernel(&self) -> Context {
        let machine = if self.machine.root.is_real() { self.machine.clone() } else { Machine::discover("/".as_ref()) };
        Context { machine, ..self.clone() }
    }

    /// Where to try an event so that the kernel judges it as it will the real one.
    fn trial_place(&self, cpu: Option<u32>) -> Place {
        match *self.request.scope.as_built() {
            Scope::System => match cpu.or(self.machine.online.first().copied()) {
                // The kernel says what an offline CPU could count only for a task.
                Some(cpu) if self.machine.online.contains(&cpu) => Place { task: None, cpu: Some(cpu) },
                cpu => Place { task: Some(0), cpu },
            },
            Scope::Process(pid) => Place { task: Some(self.targets().live_thread_of(pid)), cpu },
            // Android's shell may count its own processes, but no app's. Process 1 stands in for one yet to start.
            Scope::App(_) if rustix::process::geteuid().as_raw() == ANDROID_SHELL_UID => {
                let mut targets = self.targets();
                targets.rescan();
                Place { task: Some(targets.targets().first().map_or(1, |app| app.pid)), cpu }
            }
            _ => Place { task: Some(0), cpu },
        }
    }
}

/// CPUs that count the same events in the same groups.
#[derive(Clone, Debug, Default)]
pub struct Domain {
    /// Empty for software events, and where PMUs are hidden.
    pub pmu: String,
    pub cpus: Vec<u32>,
    /// Its counters are few, so a group may be kept waiting.
    pub scheduled: bool,
    /// A task's groups must be opened on each CPU, as no code names this PMU alone.
    pub only_by_cpu: bool,
    /// We let one group run at a time. Otherwise the kernel runs as many as fit, and rotates the rest.
    pub takes_turns: bool,
    pub groups: Vec<Vec<Member>>,
}

#[derive(Default)]
pub struct CounterPlan {
    pub domains: Vec<Domain>,
    /// Trial events, kept until the real ones are open: the kernel patches its own code for the first and the last.
    pub trials: Vec<Box<dyn Counter>>,
}
