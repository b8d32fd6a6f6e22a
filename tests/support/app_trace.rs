//! An app's trace as it is stored, for what `decode` has no column for.

use std::collections::BTreeMap;
use std::path::Path;

use prost::Message;

use super::synthetic::{Body, proto};

#[derive(Debug)]
pub struct Section {
    /// With those around it, as in `frame;decode`.
    pub path: String,
    pub tid: u32,
    pub thread: String,
    /// By event. `None`: not counted.
    pub counts: BTreeMap<String, Option<i64>>,
    pub sources: BTreeMap<String, proto::Source>,
    pub stored: proto::Section,
}

impl Section {
    #[track_caller]
    pub fn count(&self, event: &str) -> i64 {
        self.counts.get(event).copied().flatten().unwrap_or_else(|| panic!("no count of {event} in {self:?}"))
    }
}

#[derive(Default)]
pub struct AppTrace {
    pub header: proto::Header,
    pub sections: Vec<Section>,
    pub marks: Vec<String>,
    pub readings: Vec<(String, i64)>,
    /// How many were lost, by the reason given.
    pub losses: BTreeMap<String, u64>,
    pub has_end: bool,
}

impl AppTrace {
    #[track_caller]
    pub fn read(path: impl AsRef<Path>) -> AppTrace {
        AppTrace::of(&std::fs::read(path).unwrap())
    }

    #[track_caller]
    pub fn of(bytes: &[u8]) -> AppTrace {
        let mut trace = AppTrace::default();
        for body in proto::Trace::decode(bytes).unwrap().record.into_iter().filter_map(|record| record.body) {
            match body {
                Body::Header(header) => trace.header = *header,
                Body::Annotations(annotations) => trace.add(annotations),
                Body::Gap(gap) if gap.cause() == proto::gap::Cause::AnnotationsDropped => {
                    *trace.losses.entry(gap.detail).or_default() += gap.lost;
                }
                Body::End(_) => trace.has_end = true,
                _ => {}
            }
        }
        trace
    }

    fn add(&mut self, record: proto::Annotations) {
        let name = |position: u32| record.names[position as usize].clone();
        let events = || record.counters.iter().map(|counter| self.header.events[counter.event as usize].name.clone());
        let section = |stored: &proto::Section| Section {
            path: stored.parents.iter().copied().chain([stored.name]).map(name).collect::<Vec<_>>().join(";"),
            tid: record.tid(),
            thread: record.thread_name.clone(),
            counts: events().zip(stored.counts.iter().map(|&count| (count >= 0).then_some(count))).collect(),
            sources: events().zip(record.counters.iter().map(proto::SectionCounter::source)).collect(),
            stored: stored.clone(),
        };
        self.sections.extend(record.sections.iter().map(section));
        self.marks.extend(record.marks.iter().map(|mark| name(mark.name)));
        self.readings.extend(record.readings.iter().map(|reading| (name(reading.name), reading.value)));
    }

    /// In the order in which they ended.
    pub fn paths(&self) -> Vec<&str> {
        self.sections.iter().map(|section| section.path.as_str()).collect()
    }

    /// The only section with this path.
    #[track_caller]
    pub fn section(&self, path: &str) -> &Section {
        let found: Vec<&Section> = self.sections.iter().filter(|section| section.path == path).collect();
        assert_eq!(found.len(), 1, "{path} among {:?}", self.paths());
        found[0]
    }

    /// The losses whose reason holds these words.
    pub fn lost(&self, words: &str) -> u64 {
        self.losses.iter().filter(|(detail, _)| detail.contains(words)).map(|(_, lost)| lost).sum()
    }

    /// The reason that the header gives for an event's absence.
    pub fn refusal(&self, event: &str) -> Option<&proto::Refusal> {
        let is_it = |&position: &u32| self.header.events[position as usize].name == event;
        self.header.refusals.iter().find(|refusal| refusal.events.iter().any(is_it))
    }
}
