//! Parses a file's records on a second thread. That is half the work of a report.

use std::fs::File;
use std::io;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;

use super::{Decoder, Visitor};
use crate::trace::proto::record::Body;
use crate::trace::reader::{Item, RecordReader};

/// Records pass between the threads in lots of about this many stored bytes.
const LOT_BYTES: usize = 128 * 1024;
const RECORDS_IN_LOT: usize = 1024;

type Lot = Vec<io::Result<Item<'static>>>;

impl Decoder {
    /// As `read`. Records wait for their lot to fill, so it is not for a pipe.
    pub fn read_ahead(mut self, file: File, visitor: &mut impl Visitor) -> io::Result<()> {
        thread::scope(|scope| {
            let ((parsed, lots), (used, spent)) = (mpsc::sync_channel(2), mpsc::channel());
            thread::Builder::new().spawn_scoped(scope, move || parse(file, &parsed, &spent))?;
            for lot in lots {
                let bodies = lot.into_iter().map(|item| self.take_usable(item?, visitor)).collect::<io::Result<_>>()?;
                // Memory is freed fastest by the thread that allocated it.
                used.send(bodies).unwrap_or_default();
            }
            self.finish(visitor)
        })
    }
}

fn parse(file: File, parsed: &SyncSender<Lot>, spent: &Receiver<Vec<Option<Body>>>) {
    let (mut reader, mut ended) = (RecordReader::new(file), false);
    while !ended {
        let (mut lot, mut bytes) = (Lot::new(), 0);
        let mut to_free = spent.try_iter().flatten();
        while !ended && bytes < LOT_BYTES && lot.len() < RECORDS_IN_LOT {
            drop(to_free.next());
            let item = reader.next_item().transpose().map(|item| match item? {
                Item::Record { record, offset, stored } => {
                    bytes += stored.len();
                    Ok(Item::Record { record, offset, stored: &[] })
                }
                Item::Damage(damage) => Ok(Item::Damage(damage)),
            });
            ended = !matches!(item, Some(Ok(_)));
            lot.extend(item);
        }
        to_free.for_each(drop);
        ended |= parsed.send(lot).is_err();
    }
}
