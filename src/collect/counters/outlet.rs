//! The stream of one group.

use super::site::Totals;
use crate::collect::source::start_row;
use crate::kernel::group::Member;
use crate::plan::Domain;
use crate::trace::journal::{Journal, StreamId};
use crate::trace::proto;

pub struct Outlet {
    pub stream: StreamId,
    row: Vec<i64>,
}

impl Outlet {
    /// One for each of the domain's groups, counting from zero at `start_ns`. `whose` has the task and the period.
    pub fn define_all(
        domain: &Domain,
        cpu: Option<u32>,
        whose: &proto::Stream,
        start_ns: u64,
        journal: &mut Journal,
    ) -> Vec<Outlet> {
        let column = |member: &Member| proto::Column {
            event: member.event,
            cpu,
            multiplier: if member.multiplier == 1 { 0 } else { member.multiplier },
            label: String::new(),
            operand_copy: member.operand_copy,
        };
        let define = |members: &Vec<Member>| {
            let row = vec![0; members.len() + 2 * usize::from(domain.scheduled)];
            let stream = journal.define(proto::Stream {
                source: proto::Source::Perf.into(),
                columns: members.iter().map(column).collect(),
                pmu: domain.pmu.clone(),
                scheduled: domain.scheduled,
                start: start_row(start_ns, &row),
                ..whose.clone()
            });
            Outlet { stream, row }
        };
        domain.groups.iter().map(define).collect()
    }

    /// Nothing in a row goes back. A read can fall short for an instant, while an ending thread's counts pass to its parent.
    pub fn write(&mut self, time_ns: u64, totals: &Totals, journal: &mut Journal) {
        let latest = totals.counts.iter().copied().chain([totals.running_ns, totals.missed_ns]);
        self.row.iter_mut().zip(latest).for_each(|(kept, latest)| *kept = latest.max(*kept));
        journal.push(self.stream, time_ns, &self.row);
    }
}
