//! What was asked for, and what came of asking.

use std::collections::BTreeMap;

use crate::catalog::{Event, Probe, table};
use crate::request::Request;
use crate::trace::proto::{self, Source, refusal::Verdict};

#[derive(Clone, Debug)]
pub struct Wanted {
    /// In the header's events.
    pub position: u32,
    pub event: Event,
    pub period_ns: u64,
    /// An earlier pass gave its values.
    pub operand_copy: bool,
}

impl Wanted {
    /// The request's events. "Every CPU" brings in the numbered cores that the machine has.
    pub fn list(request: &Request, cpus: &[u32]) -> Vec<Wanted> {
        let mut wanted: Vec<Wanted> = Vec::new();
        let mut add = |event: &Event, period_ns: u64| {
            if !wanted.iter().any(|known| known.event.same_as(event)) {
                let operand_copy = request.counted_earlier.contains(&event.name());
                wanted.push(Wanted { position: wanted.len() as u32, event: event.clone(), period_ns, operand_copy });
            }
        };
        for selected in &request.selection.events {
            add(&selected.event, request.period_ns_of(selected));
        }
        for selected in &request.selection.events {
            if let (Probe::SysfsFrequency(None) | Probe::FtraceFrequency(None), Some(every)) =
                (&selected.event.probe, selected.event.id)
            {
                let cores = cpus.iter().filter_map(|&cpu| table::by_id(table::frequency_of_cpu(every, cpu)));
                cores.for_each(|core| add(core, request.period_ns_of(selected)));
            }
        }
        wanted
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Refused {
    pub verdict: Verdict,
    pub reason: String,
}

impl Refused {
    pub fn absent(reason: impl Into<String>) -> Refused {
        Refused { verdict: Verdict::Absent, reason: reason.into() }
    }

    pub fn denied(reason: impl Into<String>) -> Refused {
        Refused { verdict: Verdict::Denied, reason: reason.into() }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// The events that will have rows, by position.
    pub granted: BTreeMap<u32, Source>,
    pub refusals: Vec<proto::Refusal>,
    /// Events that may count user mode alone, and are renamed to say so.
    pub user_only: Vec<u32>,
    pub notes: Vec<String>,
}

impl Findings {
    pub fn grant(&mut self, wanted: &Wanted, source: Source) {
        self.granted.insert(wanted.position, source);
    }

    pub fn refuse(&mut self, wanted: &Wanted, refused: &Refused) {
        self.refuse_on(wanted, refused, Vec::new());
    }

    pub fn refuse_all(&mut self, wanted: &[Wanted], refused: &Refused) {
        wanted.iter().for_each(|wanted| self.refuse(wanted, refused));
    }

    /// Refuses it on these CPUs alone.
    pub fn refuse_on(&mut self, wanted: &Wanted, Refused { verdict, reason }: &Refused, cpus: Vec<u32>) {
        match self.refusals.iter_mut().find(|known| known.reason == *reason && known.cpus == cpus) {
            Some(known) => known.events.push(wanted.position),
            None => self.refusals.push(proto::Refusal {
                events: vec![wanted.position],
                verdict: (*verdict).into(),
                reason: reason.clone(),
                cpus,
            }),
        }
    }

    pub fn note(&mut self, note: impl Into<String>) {
        let note = note.into();
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}
