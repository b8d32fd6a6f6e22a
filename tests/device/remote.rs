//! `coretap --adb`, through the real adb and adbd. The guest is no Android, so `run-as`, `pm`, `cmd` and `am` are scripts.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use crate::recorded::{MISSES, OFFER, THIRTEEN_THOUSAND, by};
use crate::rig::{Guest, Options, agent_path, checked, wait_until};
use crate::support::{Finished, HOST, Row, decode, succeed, total};

const FAULTS: &str = "PERF_SW_PAGE_FAULTS";

/// com.example.app is debuggable, and com.example.store is not. `become` is `work as`, for any user.
const ANDROID: &str = r#"cd /bin
script() { { echo '#!/bin/sh'; cat; } >$1; chmod 755 $1; }
cp work become; chmod u+s become
for name in com.example.app com.example.app:remote com.example.apple com.example.store; do ln -s work $name; done
mkdir -p /data/app; chown 10100:10100 /data/app; chmod 700 /data/app
echo -1 >/proc/sys/kernel/perf_event_paranoid
script pm <<'END'
case $2 in com.example.app | com.example.store | sections) echo package:/data/app/base.apk ;; *) exit 1 ;; esac
END
script run-as <<'END'
[ $1 = com.example.app ] || { echo "run-as: package not debuggable: $1" >&2; exit 1; }
shift; exec become as 10100 sh -c 'cd /data/app; exec "$@"' sh "$@"
END
script cmd <<'END'
echo 'priority=0 preferredOrder=0 match=0x108000 specificIndex=-1 isDefault=true'
echo 'com.example.app/.Main$Inner'
END
script am <<'END'
case $* in
  'force-stop com.example.app') become as 0 killall -9 -q com.example.app; true ;;
  'start -n com.example.app/.Main$Inner') setsid become as 10100 com.example.app sleep 999999 >/dev/null 2>&1 & ;;
  *) echo "Error: $*" ;;
esac
END"#;

fn coretap(guest: &Guest, arguments: &str) -> Command {
    let mut command = guest.host_command(HOST);
    let (first, rest) = arguments.split_once(' ').unwrap();
    command.current_dir(guest.scratch()).arg(first).stdin(Stdio::null()).process_group(0);
    if std::env::var_os("CORETAP_TEST_AGENT").is_some() && !rest.contains("--agent") {
        command.arg("--agent").arg(agent_path());
    }
    command.args(rest.split(' '));
    command
}

/// Gives stderr.
#[track_caller]
fn exits(code: i32, command: &mut Command) -> String {
    let finished = Finished::from(command.output().unwrap());
    assert_eq!(finished.code, Some(code), "{command:?}: {finished:?}");
    finished.stderr
}

#[track_caller]
fn assert_says(said: &str, text: &str) {
    assert!(said.contains(text), "expected `{text}` in:\n{said}");
}

/// `verify` checks each record's number, so it finds one that is lost or doubled, and a missing end.
#[track_caller]
fn whole(guest: &Guest, trace: &str) -> Vec<Row> {
    succeed(guest.scratch(), &["verify", trace]);
    decode(guest.scratch().join(trace))
}

#[track_caller]
fn assert_clean(guest: &Guest, folder: &str) {
    let left = guest.run(&format!("become as 0 ls {folder}; ps | grep 'coretap-agen[t]' || true"));
    assert!(left.starts_with("coretap-agent-") && left.lines().count() == 1, "{left}");
}

struct Running<'a> {
    guest: &'a Guest,
    host: Child,
}

impl Running<'_> {
    /// Returns once the trace has begun to arrive.
    fn start<'a>(guest: &'a Guest, arguments: &str) -> Running<'a> {
        let _ = fs::remove_file(guest.scratch().join("trace.ctap"));
        let stderr = fs::File::create(guest.scratch().join("stderr")).unwrap();
        let mut running = Running { guest, host: coretap(guest, arguments).stderr(stderr).spawn().unwrap() };
        wait_until("the trace", || running.bytes() > 0 || running.host.try_wait().unwrap().is_some());
        assert!(running.bytes() > 0, "{}", running.said());
        running
    }

    fn bytes(&self) -> u64 {
        self.guest.scratch().join("trace.ctap").metadata().map_or(0, |file| file.len())
    }

    fn said(&self) -> String {
        fs::read_to_string(self.guest.scratch().join("stderr")).unwrap()
    }

    fn wait_for_rows(&self, what: &str, condition: impl Fn(&[Row]) -> bool) {
        wait_until(what, || condition(&decode(self.guest.scratch().join("trace.ctap"))));
    }

    /// As a terminal does it: to adb as well.
    fn press_ctrl_c(mut self) -> (Vec<Row>, String) {
        checked(Command::new("sh").args(["-c", &format!("kill -INT -{}", self.host.id())]));
        assert!(self.host.wait().unwrap().success(), "{}", self.said());
        (whole(self.guest, "trace.ctap"), self.said())
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{:?}", crate::support::run(self.guest.scratch(), &["verify", "trace.ctap"]));
            println!(
                "--- coretap ---\n{}{}",
                self.said(),
                String::from_utf8_lossy(&self.guest.sh("ps | grep -v ' \\['").stdout)
            );
        }
        let _ = self.host.kill().and_then(|()| self.host.wait());
    }
}

#[test]
fn a_host_records_through_adb() {
    let guest = Guest::boot(Options::default());
    guest.run(OFFER);
    guest.run(ANDROID);
    crate::app::install(&guest);
    for check in [
        counts_arrive_from_both_arm_agents,
        a_pulled_cable_loses_nothing,
        a_detached_recording_outlives_the_cable,
        two_devices_get_a_trace_each,
        a_folder_that_cannot_serve_is_named,
        an_app_is_followed_as_root,
        an_app_is_counted_through_run_as,
        an_app_that_is_not_debuggable_gets_what_proc_has,
        an_apps_own_library_is_reached_through_a_forward,
        a_device_that_is_not_ready_is_named,
    ] {
        let began = std::time::Instant::now();
        check(&guest);
        println!("a check took {:.1?}", began.elapsed());
    }
}

fn counts_arrive_from_both_arm_agents(guest: &Guest) {
    let armv7 = concat!(env!("CARGO_MANIFEST_DIR"), "/target/dist/agent/armv7/coretap-agent");
    fs::copy(armv7, guest.scratch().join("armv7")).expect("android/build.sh agent armv7");
    for agent in [" --agent armv7", ""] {
        // A command's counters are read, and the system's are sampled into a ring.
        for scope in ["", " -a -i 10ms"] {
            exits(
                0,
                &mut coretap(
                    guest,
                    &format!("record --adb{agent}{scope} -e cache-misses,cs,freq,mem -- {THIRTEEN_THOUSAND}"),
                ),
            );
            assert_eq!(total(&whole(guest, "trace.ctap"), MISSES), 13_000, "{agent}{scope}");
        }
    }
    let word = "it's \"$HOME\" `id`\n*";
    let echoed =
        coretap(guest, "record --adb -e cs -- sh -c").args([r#"printf %s "$0"; exit 9"#, word]).output().unwrap();
    assert_eq!((echoed.status.code(), &echoed.stdout[..]), (Some(9), word.as_bytes()));
    assert_says(&checked(&mut coretap(guest, "list --adb -e cycles")), "available");
    assert_clean(guest, "/data/local/tmp/coretap-0");

    // The agent by hand, as the manual has it.
    let by_hand = format!("adb shell -T coretap-agent record -e mem -d 100ms -o - | {HOST} decode -");
    assert_says(&checked(guest.host_command("sh").args(["-c", &by_hand])), "MEMINFO_MEMFREE");
}

fn a_pulled_cable_loses_nothing(guest: &Guest) {
    guest.run("cat /proc/net/tcp* /proc/net/udp* | wc -l >/tmp/ports");
    let running = Running::start(guest, "record --adb -a -i 20ms -e cache-misses,mem");
    guest.run("[ $(cat /proc/net/tcp* /proc/net/udp* | wc -l) = $(cat /tmp/ports) ]");
    // It causes its misses while the host is away, which the spool's file shows.
    let job = format!(
        "until ls /data/local/tmp/coretap-0/coretap-run-*/spool-0-*; do usleep 50000; done; {THIRTEEN_THOUSAND}; echo worked >/dev/console"
    );
    guest.run(&format!("setsid sh -c '{job}' >/dev/null 2>&1 &"));
    guest.disconnect();
    wait_until("the work", || guest.console().contains("worked"));
    guest.connect();
    wait_until("the link", || running.said().contains("is back"));
    let (rows, said) = running.press_ctrl_c();
    assert_says(&said, "was lost");
    assert_eq!(total(&rows, MISSES), 13_000);
    assert_clean(guest, "/data/local/tmp/coretap-0");

    let mut running = Running::start(guest, "record --adb -e mem --linger 500ms");
    guest.run("setsid sh -c 'while ps | grep -q coretap-agen[t]; do usleep 100000; done; echo stopped >/dev/console' >/dev/null 2>&1 &");
    guest.disconnect();
    assert_eq!(running.host.wait().unwrap().code(), Some(1));
    wait_until("the agent to stop by itself", || guest.console().contains("stopped"));
    guest.connect();
    assert_says(&exits(0, &mut coretap(guest, "pull --adb")), "Added");
    whole(guest, "trace.ctap");

    let mut running = Running::start(guest, "record --adb -e mem --linger 1h");
    running.host.kill().unwrap();
    wait_until("a killed host's agent to stop", || !guest.sh("ps | grep -q 'coretap-agen[t]'").status.success());
}

fn a_detached_recording_outlives_the_cable(guest: &Guest) {
    exits(0, &mut coretap(guest, "record --adb --detach -a -e cache-misses"));
    guest.disconnect();
    guest.connect();
    guest.run(THIRTEEN_THOUSAND);
    exits(0, &mut coretap(guest, "stop --adb"));
    exits(0, &mut coretap(guest, "pull --adb -o night.ctap"));
    assert_eq!(total(&whole(guest, "night.ctap"), MISSES), 13_000);
    assert_clean(guest, "/data/local/tmp/coretap-0");
}

fn two_devices_get_a_trace_each(guest: &Guest) {
    let (first, second) = (guest.serial(), guest.serial().replace("127.0.0.1", "localhost"));
    checked(guest.host_command("adb").args(["connect", &second]));
    assert_says(&exits(2, &mut coretap(guest, "list --adb")), "adb sees several devices");
    exits(0, coretap(guest, "list --adb -e mem").env("ANDROID_SERIAL", &second));
    exits(0, &mut coretap(guest, &format!("record -s {first} -s {second} -e mem -d 300ms")));
    for serial in [&first, &second] {
        assert!(!whole(guest, &format!("trace.{}.ctap", serial.replace(':', "_"))).is_empty());
    }
    checked(guest.host_command("adb").args(["disconnect", &second]));
}

fn a_folder_that_cannot_serve_is_named(guest: &Guest) {
    guest.run("mkdir /small /noexec; mount -t tmpfs -o size=64k tmpfs /small; mount -t tmpfs -o noexec tmpfs /noexec");
    assert_says(&exits(1, &mut coretap(guest, "list --adb --device-dir /small")), "/small on 127.0.0.1");
    assert_says(&exits(1, &mut coretap(guest, "record --adb --device-dir /small")), " is full: ");
    assert_says(&exits(1, &mut coretap(guest, "list --adb --device-dir /noexec")), "programs may not run from /noexec");
    assert_eq!(guest.run("find /small /noexec -type f"), "");
}

/// Starts a process that takes `pages` faults once it is continued, and then stays. Gives its pid.
fn start_app(guest: &Guest, name: &str, pages: u32) -> u32 {
    let start = format!("setsid become as 10100 {name} wait touch {pages} sleep 999999 >/dev/null 2>&1 & echo $!");
    guest.run(&start).trim().parse().unwrap()
}

/// Lets it work once the trace shows that it is counted, and returns once the trace has its faults.
fn let_work(running: &Running, pid: u32, pages: i64) {
    running.wait_for_rows("the app to be found", |rows| rows.iter().any(|row| row.pid == Some(pid)));
    running
        .guest
        .run(&format!("until grep -q ') T ' /proc/{pid}/stat; do usleep 10000; done; become as 0 kill -CONT {pid}"));
    running.wait_for_rows("its faults", |rows| by(rows, FAULTS, |row| row.pid).get(&Some(pid)) >= Some(&pages));
}

fn an_app_is_followed_as_root(guest: &Guest) {
    let running = Running::start(guest, "record --adb --app com.example.app -e faults");
    let stranger = start_app(guest, "com.example.apple", 1);
    let mut expected = Vec::new();
    for (name, pages) in [("com.example.app", 1000), ("com.example.app:remote", 2000), ("com.example.app", 3000)] {
        if let [(first, _), _] = expected[..] {
            guest.run(&format!("kill -9 {first}"));
        }
        let pid = start_app(guest, name, pages);
        let_work(&running, pid, pages.into());
        expected.push((pid, i64::from(pages)));
    }
    let faults = by(&running.press_ctrl_c().0, FAULTS, |row| row.pid.unwrap_or(0));
    assert_eq!(faults.len(), 3, "{faults:?}");
    assert!(expected.iter().all(|(pid, pages)| (0..100).contains(&(faults[pid] - pages))), "{faults:?}");
    guest.run(&format!("kill -9 {stranger} {} {}", expected[1].0, expected[2].0));
    assert_says(&exits(1, &mut coretap(guest, "record --adb --app com.example.none")), "is not installed");
}

/// As `adb unroot` does.
fn restart_adbd_as_shell(guest: &Guest) {
    let restart = "sleep .2; killall -9 adbd; while pidof adbd; do usleep 10000; done; become as 2000 adbd &
        until grep -q \":15B3 .* 0A .* 2000 \" /proc/net/tcp*; do usleep 10000; done; echo unrooted >/dev/console";
    guest.run(&format!("setsid sh -c '{restart}' >/dev/null 2>&1 &"));
    guest.disconnect();
    wait_until("adbd", || guest.console().contains("unrooted"));
    guest.connect();
    assert_eq!(guest.run("id -u"), "2000\n");
}

fn an_app_is_counted_through_run_as(guest: &Guest) {
    restart_adbd_as_shell(guest);
    let warm = start_app(guest, "com.example.app", 1);
    let running = Running::start(guest, "record --adb --app com.example.app --launch -e faults,cycles");
    running.wait_for_rows("the app", |rows| rows.iter().any(|row| row.value.is_some()));
    let pid = start_app(guest, "com.example.app:remote", 1000);
    let_work(&running, pid, 1000);
    let (rows, said) = running.press_ctrl_c();
    assert!(rows.iter().all(|row| row.source == "perf" && row.pid != Some(warm)));
    assert!(total(&rows, "PERF_HW_CPU_CYCLES") > 0);
    assert_eq!(said.matches("of the start of com.example.app\n").count(), 1, "{said}");

    let said = exits(0, &mut coretap(guest, "record --adb --app com.example.app --detach -e faults"));
    for line in said.lines().filter_map(|line| line.split_once("  coretap ")) {
        exits(0, &mut coretap(guest, line.1));
    }
    assert_clean(guest, "/data/app/no_backup/coretap");
}

fn an_app_that_is_not_debuggable_gets_what_proc_has(guest: &Guest) {
    let running = Running::start(guest, "record --adb --app com.example.store -e faults,cycles,freq");
    let_work(&running, start_app(guest, "com.example.store", 1000), 1000);
    let (rows, said) = running.press_ctrl_c();
    assert_says(&said, "perf cannot count com.example.store, as it is not debuggable");
    assert_says(&said, "denied: PERF_HW_CPU_CYCLES");
    assert!(rows.iter().all(|row| row.source != "perf") && rows.iter().any(|row| row.source == "sysfs"));
    assert_clean(guest, "/data/local/tmp/coretap-2000");
}

fn an_apps_own_library_is_reached_through_a_forward(guest: &Guest) {
    let has_sections = |rows: Vec<Row>| rows.iter().any(|row| row.source == "app" && row.event == "decode");
    let app_trace = guest.scratch().join("trace.app.ctap");
    let running = Running::start(guest, "record --adb --app sections -e task-clock,mem");
    guest.run(&format!("setsid become as 10123 {} PATH=/app sections serve >/dev/null 2>&1 &", crate::app::OVER_GLIBC));
    wait_until("sections", || {
        app_trace.metadata().is_ok_and(|file| file.len() > 0) && has_sections(decode(&app_trace))
    });
    running.wait_for_rows("the app", |rows| rows.iter().any(|row| row.pid.is_some() && row.value.is_some()));
    running.press_ctrl_c();
    assert!(has_sections(whole(guest, "trace.app.ctap")));
    assert_says(
        &succeed(guest.scratch(), &["report", "--by", "section", "trace.app.ctap", "trace.ctap"]).stdout,
        "decode",
    );

    // `live` takes its recording as `stat` does.
    assert_says(&exits(0, &mut coretap(guest, "stat --adb --app sections -e task-clock -d 1s --by section")), "decode");
    assert_eq!(checked(guest.host_command("adb").args(["forward", "--list"])).trim(), "");
    guest.run("become as 0 killall sections");
}

/// The real adb, and a device that says nothing, or never accepts its key.
fn a_device_that_is_not_ready_is_named(guest: &Guest) {
    assert_says(&exits(1, &mut coretap(guest, "list -s other")), "adb does not see other, only 127.0.0.1");
    guest.disconnect();
    assert_says(&exits(1, &mut coretap(guest, "record --adb")), "adb sees no device");
    for (asks_for_key, text) in [(false, "is offline"), (true, "has not authorised this computer")] {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let serial = listener.local_addr().unwrap().to_string();
        let mut connect = guest.host_command("adb").args(["connect", &serial]).stdout(Stdio::null()).spawn().unwrap();
        let mut server = listener.accept().unwrap().0;
        // It answers the greeting, and then the signature, with a token to sign.
        for _ in 0..2 * u8::from(asks_for_key) {
            let mut header = [0; 24];
            server.read_exact(&mut header).unwrap();
            server.read_exact(&mut vec![0; u32::from_le_bytes(header[12..16].try_into().unwrap()) as usize]).unwrap();
            let auth = u32::from_le_bytes(*b"AUTH");
            server
                .write_all(&[[auth, 1, 0, 20, 0, !auth].map(u32::to_le_bytes).as_flattened(), &[0; 20]].concat())
                .unwrap();
        }
        wait_until(text, || {
            let state = if asks_for_key { "unauthorized" } else { "offline" };
            checked(guest.host_command("adb").arg("devices")).contains(&format!("{serial}\t{state}"))
        });
        assert_says(&exits(1, &mut coretap(guest, &format!("record -s {serial}"))), text);
        connect.kill().and_then(|()| connect.wait()).unwrap();
    }
}
