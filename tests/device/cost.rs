//! How the system calls of a tick grow with the number of CPUs.

use crate::recorded::script;
use crate::rig::{Guest, Options};
use crate::support::{decode, total};

#[test]
fn polling_reads_once_a_cpu_and_the_ring_not_at_all() {
    let guest = Guest::boot(Options::default());
    // The guest's kernel may not trace system calls, but it counts each task's reads.
    let reads_a_tick = |flags: &str| {
        let reads = "reads() { sed -n 's/^syscr: //p' /proc/$agent/io; }";
        let recorded = script(
            &guest,
            &format!(
                "{reads}; start -q -i 40ms {flags}; before=$(reads); grown; grown; echo $(($(reads) - before)); stop"
            ),
        );
        let rows = decode(guest.scratch().join("trace.ctap"));
        assert!(total(&rows, &rows[0].event) > 0);
        let ticks = rows
            .iter()
            .filter(|row| (&row.event, row.cpu) == (&rows[0].event, rows[0].cpu) && row.value.is_some())
            .count();
        recorded.stderr.lines().last().unwrap().parse::<f64>().unwrap() / ticks as f64
    };
    for (cpus, policies) in [(8, 3), (4, 1), (1, 1)] {
        guest.run(&format!("for cpu in $(seq {cpus} 7); do echo 0 >/sys/devices/system/cpu/cpu$cpu/online; done"));
        let [ring, polled, frequency] = ["-e sw", "-e sw --poll", "-e freq"].map(reads_a_tick);
        println!("{cpus} CPUs, reads a tick: ring {ring:.2}, polled {polled:.2}, frequency {frequency:.2}");
        // One more read says which CPUs are online.
        assert!(
            ring < 0.3 * f64::from(cpus) + 0.3
                && polled < f64::from(cpus) + 2.0
                && frequency < f64::from(policies) + 1.5
        );
    }
}
