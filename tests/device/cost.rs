//! How the system calls of a tick grow with the number of CPUs.

use crate::recorded::script;
use crate::rig::Guest;
use crate::support::Row;

/// The guest's kernel counts each task's reads, and reads are all that grows.
fn reads_a_tick(guest: &Guest, flags: &str) -> f64 {
    let note = "{ read _; read _; read _ reads; } </proc/$agent/io; read time _ </proc/uptime; echo $time $reads";
    let recorded = script(guest, &format!("start -q -i 40ms {flags}; {note}; grown; grown; {note}; stop"));
    let noted: Vec<f64> = recorded.stderr.split_whitespace().rev().take(4).map(|word| word.parse().unwrap()).collect();
    let [reads_after, end, reads_before, begin] = noted[..] else { panic!("{}", recorded.stderr) };
    let first = &recorded.rows[0];
    let is_tick = |row: &&Row| (&row.event, row.cpu) == (&first.event, first.cpu) && row.value.is_some();
    let ticks = recorded.rows.iter().filter(is_tick).filter(|row| (begin..end).contains(&(row.time_ns as f64 / 1e9)));
    (reads_after - reads_before) / ticks.count() as f64
}

/// Leaves one CPU online.
pub fn polling_reads_once_a_cpu_and_the_ring_not_at_all(guest: &Guest) {
    for (cpus, policies) in [(8, 3), (4, 1), (1, 1)] {
        guest.run(&format!("for cpu in $(seq {cpus} 7); do echo 0 >/sys/devices/system/cpu/cpu$cpu/online; done"));
        let (cpus, policies) = (f64::from(cpus), f64::from(policies));
        // One more read says which CPUs are online, and a CPU whose clock seems to lag is read twice.
        for (flags, most) in
            [("-e sw", 0.3 * cpus + 0.4), ("-e sw --poll", 1.5 * cpus + 2.0), ("-e freq", policies + 2.0)]
        {
            // An emulator that the host starves has lagging clocks, so it gets three tries.
            let mut tries = (0..3).map(|_| reads_a_tick(guest, flags));
            let is_within = tries.any(|reads| {
                println!("{cpus} CPUs, {flags}: {reads:.2} reads a tick");
                reads < most
            });
            assert!(is_within, "{cpus} CPUs, {flags}: {most} reads a tick or more");
        }
    }
}
