//! Tables that arrow-rs writes. `tests/clients/s3` has those of pyarrow.

use std::fs::{self, DirEntry};
use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{ArrayRef, DictionaryArray, Int64Array, RecordBatch, StringArray};
use arrow_ipc::writer::{FileWriter, StreamWriter};
use rocewell::arrow::{Bodies, Selection, Stream};
use rocewell::object::Options;
use rocewell::{Error, ErrorKind, Memory};
use rustix::process::Pid;
use rustix::thread::sched_getaffinity;

use support::s3::*;

const BOTH: [Bodies; 2] = [Bodies::Inline, Bodies::Lent];

fn batch(rows: usize) -> RecordBatch {
    let numbers = Int64Array::from_iter((0..rows).map(|row| (row % 7 != 0).then(|| fastrand::i64(..))));
    let words = Arc::new(StringArray::from(vec!["red", "green"]));
    let colours = DictionaryArray::<Int32Type>::new((0..rows).map(|row| row as i32 % 2).collect(), words);
    RecordBatch::try_from_iter_with_nullable([
        ("n", Arc::new(numbers) as ArrayRef, true),
        ("colour", Arc::new(colours), false),
    ])
    .unwrap()
}

fn as_stream(batches: &[RecordBatch]) -> Vec<u8> {
    let mut writer = StreamWriter::try_new(Vec::new(), &batch(0).schema()).unwrap();
    batches.iter().for_each(|batch| writer.write(batch).unwrap());
    writer.into_inner().unwrap()
}

fn as_file(batches: &[RecordBatch]) -> Vec<u8> {
    let mut writer = FileWriter::try_new(Vec::new(), &batch(0).schema()).unwrap();
    batches.iter().for_each(|batch| writer.write(batch).unwrap());
    writer.into_inner().unwrap()
}

fn open(site: &Site, ticket: &str, memory: &Memory, bodies: Bodies) -> Result<Stream, Error> {
    Stream::open(
        &format!("arrow://{}/{ticket}", site.address(4430)),
        memory,
        &Options::new("reader", SECRET),
        bodies,
    )
}

#[test]
fn batches_come_back_equal_and_lie_in_the_memory() {
    let site = s3_site(&[DIRECT_LISTENER]);
    let (appliance, memory) = (serve(&site), Memory::new(64 << 20).unwrap());
    let whole = memory.buffer(memory.size()).unwrap().as_ptr_range();
    let rows =
        [0, 1, 400, 100_000, 0, 3, 3_000_000, 70_000, 70_000, 0].into_iter().chain([20; 3000]).chain([0]);
    let batches = Vec::from_iter(rows.map(batch));
    for (stored, expected) in
        [(as_stream(&batches), &batches[..]), (as_file(&batches), &batches), (as_file(&[]), &[])]
    {
        api(&site, "writer").put("a/table", &stored);
        for bodies in BOTH {
            let (read, mut expected) = (
                open(&site, "models/a/table", &memory, bodies).unwrap().into_batches().unwrap(),
                expected.iter(),
            );
            for found in read.map(Result::unwrap) {
                assert!(Some(&found) == expected.next());
                assert!(
                    found.num_rows() == 0 || whole.contains(&found.column(0).to_data().buffers()[0].as_ptr())
                );
            }
            assert!(expected.next().is_none());
        }
    }
    expect_nothing_held(&appliance);
    assert_eq!(transfers(&appliance)["by_channel"]["gets"], 6);
}

#[test]
fn bad_tickets_and_bad_tables_are_errors_at_the_caller() {
    let site = s3_site(&[DIRECT_LISTENER, "[[bucket]]\nname = 'private'\npath = 'private'\n"]);
    let (appliance, api, memory) = (serve(&site), api(&site, "writer"), Memory::new(1 << 20).unwrap());
    let read = |ticket: &str| {
        open(&site, ticket, &memory, Bodies::Lent).map_err(std::io::Error::from)?.write_to(Vec::new())
    };
    for (ticket, cause) in [
        ("models", "BUCKET/KEY"),
        ("models/absent", "no such key"),
        ("absent/key", "no such bucket"),
        ("private/key", "no rights"),
    ] {
        assert!(read(ticket).unwrap_err().to_string().contains(cause), "{ticket}");
    }
    assert!(read(&"x".repeat(5000)).unwrap_err().to_string().contains("takes at most"));
    let at_s3 = format!("arrow://{}/models/key", site.address(S3_PORT));
    let error = Stream::open(&at_s3, &memory, &Options::new("reader", SECRET), Bodies::Inline).unwrap_err();
    assert!(error.to_string().contains("speaks HTTP; use the address of a `direct` listener"), "{error}");
    for options in [Options::new("nobody", SECRET), Options::new("reader", "another")] {
        let url = format!("arrow://{}/models/key", site.address(4430));
        assert_eq!(
            Stream::open(&url, &memory, &options, Bodies::Inline).unwrap_err().kind(),
            ErrorKind::PermissionDenied
        );
    }
    let (stream, file) = (as_stream(&[batch(50), batch(50)]), as_file(&[batch(50)]));
    for (stored, cause) in [
        (&b""[..], "not an Arrow"),
        (b"name,fare\n", "not an Arrow"),
        (b"PAR1 is Parquet", "cannot be decoded"),
        (&stream[stream.len() - 8..], "no schema"),
        (&stream[..20], "cut short"),
        (&stream[..stream.len() - 8], "cut short"),
        (&stream[..stream.len() - 100], "cut short"),
        (&file[..file.len() - 1], "cut short"),
        (&file[..8], "cut short"),
    ] {
        api.put("key", stored);
        let error = read("models/key").unwrap_err();
        assert!(
            error.kind() == std::io::ErrorKind::InvalidInput && error.to_string().contains(cause),
            "{error}"
        );
    }
    let (pids, mut rng) = (appliance.status()["processes"].take(), fastrand::Rng::with_seed(1));
    for _ in 0..150 {
        let mut damaged = stream.clone();
        (0..4).for_each(|_| damaged[rng.usize(..stream.len())] = [0, 0xff, rng.u8(..)][rng.usize(..3)]);
        api.put("key", &damaged);
        assert!(
            read("models/key").err().is_none_or(|error| error.kind() == std::io::ErrorKind::InvalidInput)
        );
    }
    assert_eq!(appliance.status()["processes"], pids);
    expect_nothing_held(&appliance);
}

#[test]
fn a_program_that_keeps_its_bodies_is_told_and_can_go_on() {
    let site = s3_site(&[DIRECT_LISTENER, "[transfers]\nmax_staging_per_key = '6MiB'\n"]);
    let (appliance, api, memory) = (serve(&site), api(&site, "writer"), Memory::new(1 << 20).unwrap());
    api.put("key", &as_stream(&[30_000; 40].map(batch)));
    for bodies in BOTH {
        let (mut stream, mut kept, mut count, mut shortages) =
            (open(&site, "models/key", &memory, bodies).unwrap(), Vec::new(), 0, 0);
        while let Some(message) = stream.next_message().transpose() {
            match message {
                Ok(message) => kept.push(message),
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
                    (count, shortages) = (count + std::mem::take(&mut kept).len(), shortages + 1);
                }
            }
        }
        assert!(count + kept.len() == 42 && shortages > 5);
        drop(stream);
        expect_nothing_held(&appliance);
    }
    api.put("key", &as_stream(&[batch(1_000_000)]));
    let error = open(&site, "models/key", &memory, Bodies::Inline).unwrap_err();
    assert!(error.to_string().contains("max_staging_per_key"), "{error}");
}

#[test]
fn a_slow_or_dead_reader_holds_little_and_not_for_long() {
    for (seconds, leaves) in [(300, true), (2, false)] {
        let site = s3_site(&[DIRECT_LISTENER, &format!("[transfers]\nchannel_idle_seconds = {seconds}\n")]);
        let (appliance, memory) = (serve(&site), Memory::new(2 << 20).unwrap());
        api(&site, "writer").put("key", &as_stream(&[50_000; 100].map(batch)));
        for bodies in BOTH {
            let mut stream = open(&site, "models/key", &memory, bodies).unwrap();
            if leaves {
                // Four runs of seven batches each, and the connection's packets.
                wait_for("the window", || {
                    (transfers(&appliance)["usage"]["staging_bytes"] == 20 * MIB + (516 << 10)).then_some(())
                });
                drop(stream);
                expect_nothing_held(&appliance);
            } else {
                expect_nothing_held(&appliance);
                assert_eq!(
                    stream.write_to(Vec::new()).unwrap_err().kind(),
                    std::io::ErrorKind::ConnectionAborted
                );
            }
        }
    }
}

#[test]
fn what_has_come_is_given_out_after_the_connection_has_gone() {
    let site = s3_site(&[DIRECT_LISTENER]);
    let (appliance, memory, stored) =
        (serve(&site), Memory::new(1 << 20).unwrap(), as_stream(&[5; 9].map(batch)));
    api(&site, "writer").put("key", &stored);
    let (mut stream, mut found) = (open(&site, "models/key", &memory, Bodies::Inline).unwrap(), Vec::new());
    wait_for("the end marker", || {
        (appliance.stats()["connections"][0]["commands"]["read"]["operations"] == 2).then_some(())
    });
    // It is counted when it is posted, and may leave only after the client's next acknowledgement or probe.
    let received = || appliance.stats()["transports"]["soft"]["packets_received"].as_u64().unwrap();
    let before = received();
    wait_for("it to be sent", || (received() > before).then_some(()));
    done(&site, &format!("DELETE connections/{}", appliance.get("/api/v1/connections")[0]["id"]), NONE);
    // Long enough for the stream to notice.
    std::thread::sleep(std::time::Duration::from_millis(700));
    stream.write_to(&mut found).unwrap();
    assert!(found == stored);
}

fn open_column(site: &Site, ticket: &str, memory: &Memory) -> Result<Stream, Error> {
    let (url, options) = (format!("arrow://{}/{ticket}", site.address(4430)), Options::new("reader", SECRET));
    Stream::open_selected(&url, memory, &options, Bodies::Inline, &Selection::default().columns(["n"]))
}

#[test]
fn a_selection_is_recorded_as_refused_only_if_it_was() {
    let site = s3_site(&[DIRECT_LISTENER, "[[bucket]]\nname = 'private'\npath = 'private'\n"]);
    let (appliance, memory) = (serve(&site), Memory::new(1 << 20).unwrap());
    api(&site, "writer").put("key", &as_stream(&[batch(5)]));
    open_column(&site, "models/key", &memory).unwrap().write_to(Vec::new()).unwrap();
    open_column(&site, "private/key", &memory).unwrap_err();
    let refusals = wait_for("the refusal", || {
        appliance.get("/api/v1/events?kind=refusal").as_array().filter(|all| !all.is_empty()).cloned()
    });
    let found = Vec::from_iter(refusals.iter().map(|event| (&event["code"], &event["bucket"])));
    assert_eq!(found, [(&json!("access-denied"), &json!("private"))]);
}

#[test]
fn a_decoder_keeps_off_the_polling_cores() {
    let site = s3_site(&[DIRECT_LISTENER, &one_core()]);
    let (appliance, memory) = (serve(&site), Memory::new(2 << 20).unwrap());
    // It is too long to be decoded before it is read.
    api(&site, "writer").put("key", &as_stream(&[50_000; 50].map(batch)));
    let _stream = open_column(&site, "models/key", &memory).unwrap();
    let parent = format!("\nPPid:\t{}\n", appliance.pid("control"));
    let is_decoder = |process: &DirEntry| {
        fs::read_to_string(process.path().join("status"))
            .is_ok_and(|status| status.starts_with("Name:\trocewell-decode\n") && status.contains(&parent))
    };
    let decoder = fs::read_dir("/proc").unwrap().flatten().find(is_decoder).expect("a decoder runs");
    let pid = Pid::from_raw(decoder.file_name().to_str().unwrap().parse().unwrap());
    let (allowed, cores) = (sched_getaffinity(pid).unwrap(), appliance.status()["cores"].take());
    assert!(rocewell_engine::cpu::allowed().len() > 1, "this test needs two CPUs");
    assert!(!allowed.is_set(cores[0]["cpu"].as_u64().unwrap() as usize), "{cores}");
}

#[test]
fn a_header_that_does_not_fit_the_memory_says_so() {
    let site = s3_site(&[DIRECT_LISTENER]);
    let _appliance = serve(&site);
    let wide = RecordBatch::try_from_iter([("x".repeat(9000), batch(1).column(1).clone())]).unwrap();
    api(&site, "writer")
        .put("key", &StreamWriter::try_new(Vec::new(), &wide.schema()).unwrap().into_inner().unwrap());
    let error = open(&site, "models/key", &Memory::new(8192).unwrap(), Bodies::Inline).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
}
