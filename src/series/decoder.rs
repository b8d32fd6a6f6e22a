//! Follows recordings through their records, and tells a visitor what they hold.

use std::collections::BTreeMap;
use std::io::{self, Read};

use super::problem::Problems;
use super::stream::{self, Scaler, Stream};
use super::{Problem, Visitor};
use crate::trace::proto::{self, record::Body};
use crate::trace::reader::{Item, RecordReader};
use crate::trace::{MAJOR_VERSION, batch, limits};

/// Decodes all of `input`. Damage goes to the visitor; input that is no trace at all is an error.
pub fn read(input: impl Read, visitor: &mut impl Visitor) -> io::Result<()> {
    Decoder::default().read(input, visitor)
}

#[derive(Default)]
pub struct Decoder {
    recording: Option<Recording>,
    /// Some input has looked like a trace, if only the start of one.
    recognised: bool,
    saw_bytes: bool,
    rows: Vec<i64>,
    problems: Problems,
}

struct Recording {
    id: u32,
    next_sequence: u64,
    header: proto::Header,
    streams: BTreeMap<u32, (Stream, Scaler)>,
    free_slots: Vec<usize>,
    columns: usize,
}

/// Why a record gave less than it should.
enum Fault {
    Unusable(&'static str),
    Fatal(io::Error),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Fault::Fatal(error)
    }
}

fn refusal(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

fn within(count: usize, limit: usize, what: &str) -> io::Result<()> {
    if count > limit {
        Err(refusal(format!("the trace has {count} {what}, past the limit of {limit}")))
    } else {
        Ok(())
    }
}

fn names_within_limit<'a>(names: impl IntoIterator<Item = &'a String>) -> io::Result<()> {
    within(names.into_iter().map(String::len).max().unwrap_or(0), limits::NAME_BYTES, "bytes in a name")
}

impl Decoder {
    /// A decoder that also logs each problem, under the input's name.
    pub fn warning_of(name: String) -> Decoder {
        Decoder { problems: Problems::logged_as(name), ..Decoder::default() }
    }

    pub fn read(mut self, input: impl Read, visitor: &mut impl Visitor) -> io::Result<()> {
        let mut reader = RecordReader::new(input);
        while let Some(item) = reader.next_item()? {
            self.take(item, visitor)?;
        }
        self.finish(visitor)
    }

    pub fn take(&mut self, item: Item, visitor: &mut impl Visitor) -> io::Result<()> {
        self.saw_bytes = true;
        match item {
            Item::Damage(damage) => {
                self.recognised |= damage.kind != crate::trace::reader::DamageKind::Foreign;
                self.problems.tell(Problem::Damage(damage), visitor)?;
            }
            Item::Record { record, .. } => {
                self.recognised = true;
                let sequence = record.sequence;
                match self.take_record(record, visitor) {
                    Ok(()) => {}
                    Err(Fault::Unusable(why)) => self.problems.tell(Problem::Unusable { sequence, why }, visitor)?,
                    Err(Fault::Fatal(error)) => return Err(error),
                }
            }
        }
        visitor.record_done()
    }

    pub fn finish(&mut self, visitor: &mut impl Visitor) -> io::Result<()> {
        if !self.recognised {
            let what = if self.saw_bytes { "it holds no coretap record" } else { "it is empty" };
            return Err(refusal(format!("not a coretap trace: {what}")));
        }
        self.close(None, visitor)?;
        self.problems.finish();
        visitor.record_done()
    }

    fn close(&mut self, end: Option<&proto::End>, visitor: &mut impl Visitor) -> io::Result<()> {
        let Some(recording) = self.recording.take() else { return Ok(()) };
        for (stream, _) in recording.streams.values() {
            visitor.end_stream(stream)?;
        }
        if end.is_none() {
            self.problems.tell(Problem::Unfinished, visitor)?;
        }
        visitor.end(&recording.header, end)
    }

    fn take_record(&mut self, record: proto::Record, visitor: &mut impl Visitor) -> Result<(), Fault> {
        let sequence = record.sequence;
        if let Some(Body::Header(header)) = &record.body {
            check_header(header)?;
            // Sequence 0 again: a cut copy of a recording, joined to another copy of it.
            if self
                .recording
                .as_ref()
                .is_none_or(|open| open.id != record.recording || (sequence == 0 && open.next_sequence > 1))
            {
                self.close(None, visitor)?;
                visitor.begin(header)?;
                self.recording = Some(Recording {
                    id: record.recording,
                    next_sequence: sequence,
                    header: proto::Header::default(),
                    streams: BTreeMap::new(),
                    free_slots: Vec::new(),
                    columns: 0,
                });
            }
        }
        let recording = self.recording.as_mut().filter(|open| open.id == record.recording);
        let recording = recording.ok_or(Fault::Unusable("its recording's header is missing"))?;
        if sequence < recording.next_sequence {
            return Ok(self.problems.tell(Problem::RepeatedRecord { sequence }, visitor)?);
        }
        if sequence > recording.next_sequence {
            let first = recording.next_sequence;
            self.problems.tell(Problem::MissingRecords { first, count: sequence - first }, visitor)?;
        }
        recording.next_sequence = sequence.saturating_add(1);

        match record.body {
            Some(Body::Header(header)) => recording.header = *header,
            Some(Body::Streams(streams)) => recording.take_streams(&streams, visitor)?,
            Some(Body::Samples(samples)) => recording.take_samples(&samples, &mut self.rows, visitor)?,
            Some(Body::Gap(mut gap)) => {
                gap.streams.sort_unstable();
                gap.streams.dedup();
                let streams: Vec<&Stream> =
                    gap.streams.iter().filter_map(|id| Some(&recording.streams.get(id)?.0)).collect();
                visitor.gap(&gap, &streams)?;
            }
            Some(Body::Annotations(annotations)) => {
                check_annotations(&recording.header, &annotations)?;
                visitor.annotations(&recording.header, &annotations)?;
            }
            Some(Body::Status(status)) => visitor.status(&status)?,
            Some(Body::End(end)) => self.close(Some(&end), visitor)?,
            None => {}
        }
        Ok(())
    }
}

impl Recording {
    fn take_streams(&mut self, streams: &proto::Streams, visitor: &mut impl Visitor) -> Result<(), Fault> {
        let mut outcome = Ok(());
        for definition in &streams.defined {
            let labels = definition.columns.iter().map(|column| &column.label);
            names_within_limit(labels.chain([&definition.pmu, &definition.task_name]))?;
            if let Some((known, _)) = self.streams.get_mut(&definition.id) {
                known.task_name.clone_from(&definition.task_name);
                continue;
            }
            within(definition.columns.len(), limits::COLUMNS_IN_STREAM, "columns in a stream")?;
            within(self.streams.len() + 1, limits::STREAMS, "open streams")?;
            within(self.columns + definition.columns.len(), limits::COLUMNS, "open columns")?;
            let slot = self.free_slots.last().copied().unwrap_or(self.streams.len());
            let (stream, mut scaler) = match stream::define(&self.header, definition, slot) {
                Ok(defined) => defined,
                Err(why) => {
                    outcome = Err(Fault::Unusable(why));
                    continue;
                }
            };
            self.free_slots.pop();
            self.columns += stream.series.len();
            visitor.begin_stream(&stream)?;
            let gauges = stream.series.iter().all(|series| series.kind == proto::event::Kind::Gauge);
            if stream.period_ns == 0 && gauges && !definition.start.is_empty() {
                visitor.row(&stream, &scaler.scale(&definition.start))?;
            }
            self.streams.insert(definition.id, (stream, scaler));
        }
        for id in &streams.ended {
            if let Some((stream, _)) = self.streams.remove(id) {
                self.free_slots.push(stream.slot);
                self.columns -= stream.series.len();
                visitor.end_stream(&stream)?;
            }
        }
        outcome
    }

    fn take_samples(
        &mut self,
        samples: &proto::Samples,
        rows: &mut Vec<i64>,
        visitor: &mut impl Visitor,
    ) -> Result<(), Fault> {
        let sizes = samples.batches.iter().map(|batch| (batch.rows as usize).saturating_mul(batch.first.len()));
        within(sizes.fold(0, usize::saturating_add), limits::VALUES_IN_RECORD, "values in a record")?;
        let mut outcome = Ok(());
        for batch in &samples.batches {
            within(batch.rows as usize, limits::ROWS_IN_BATCH, "rows in a batch")?;
            let Some((stream, scaler)) = self.streams.get_mut(&batch.stream) else {
                outcome = Err(Fault::Unusable("the definition of its stream is missing"));
                continue;
            };
            match batch::unpack(batch, scaler.width, rows) {
                Ok(()) => {
                    rows.chunks_exact(scaler.width).try_for_each(|row| visitor.row(stream, &scaler.scale(row)))?
                }
                Err(why) => outcome = Err(Fault::Unusable(why)),
            }
        }
        outcome
    }
}

fn check_header(header: &proto::Header) -> io::Result<()> {
    if header.major_version != MAJOR_VERSION {
        let (major, minor) = (header.major_version, header.minor_version);
        return Err(refusal(format!(
            "the trace has format version {major}.{minor}, and this coretap reads version {MAJOR_VERSION}: use a newer coretap"
        )));
    }
    within(header.events.len(), limits::EVENTS, "events")?;
    within(header.machine.as_ref().map_or(0, |machine| machine.cpus.len()), limits::CPUS, "CPUs")?;
    names_within_limit(header.events.iter().flat_map(|event| [&event.name, &event.unit]))
}

fn check_annotations(header: &proto::Header, annotations: &proto::Annotations) -> Result<(), Fault> {
    let proto::Annotations { names, counters, sections, marks, readings, thread_name, .. } = annotations;
    names_within_limit(names.iter().chain([thread_name]))?;
    within(
        sections.iter().map(|section| section.parents.len()).max().unwrap_or(0),
        limits::SECTION_DEPTH,
        "nested sections",
    )?;
    let mut used = (sections.iter().flat_map(|section| section.parents.iter().chain([&section.name])))
        .chain(marks.iter().map(|mark| &mark.name))
        .chain(readings.iter().map(|reading| &reading.name));
    if used.any(|&name| name as usize >= names.len())
        || counters.iter().any(|counter| counter.event as usize >= header.events.len())
    {
        return Err(Fault::Unusable("it refers to a name or an event that it lacks"));
    }
    let fits = |section: &proto::Section| {
        let optional = [section.inner_counts.len(), section.coverage.len()];
        section.counts.len() == counters.len() && optional.iter().all(|&length| length == 0 || length == counters.len())
    };
    if sections.iter().all(fits) {
        Ok(())
    } else {
        Err(Fault::Unusable("a section's counts do not match its counters"))
    }
}
