//! Changes that meet one another.

use std::thread;

use crate::common::*;

const OPERATORS: usize = 4;
const REQUESTS: usize = 100;

/// With so few names that most requests meet another's.
fn any_request() -> (String, Value) {
    let pick = |names: &[&'static str]| *fastrand::choice(names).unwrap();
    let (volume, other, snapshot) =
        (pick(&["a", "b", "c"]), pick(&["a", "b", "c", "seed"]), pick(&["s", "t", "u"]));
    match fastrand::u8(0..9) {
        0 | 1 => ("POST volumes".into(), json!({ "name": volume, "from_volume": other })),
        2 => ("POST volumes".into(), json!({ "name": volume, "from_snapshot": snapshot })),
        3 => ("POST snapshots".into(), json!({ "name": snapshot, "volume": other })),
        4 => (format!("POST volumes/{other}/rollback"), json!({ "snapshot": snapshot })),
        5 => (format!("PATCH volumes/{volume}"), json!({ "size": fastrand::u64(1..4) * MIB })),
        6 => (format!("PATCH snapshots/{snapshot}"), json!({ "labels": { "by": other } })),
        7 => (format!("DELETE volumes/{volume}"), NONE),
        _ => (format!("DELETE snapshots/{snapshot}"), NONE),
    }
}

#[test]
fn changes_that_meet_leave_the_lists_and_the_files_in_agreement() {
    with_pool(Kind::Xfs, |site, _| {
        create(site, "seed", MIB);
        let data = Drive::open(site, "seed").fill(1);
        let operate = || {
            let succeeds = |(request, body): &(String, Value)| {
                let (status, answer) = send(site, request, body.clone());
                let is_clear =
                    matches!(status, 200 | 201 | 204 | 400 | 404 | 409) && answer["code"] != "busy";
                assert!(is_clear, "{request} {body}: {status} {answer}");
                status < 300
            };
            std::iter::repeat_with(any_request).take(REQUESTS).filter(succeeds).count()
        };
        let successes = thread::scope(|scope| {
            [(); OPERATORS].map(|()| scope.spawn(operate)).map(|it| it.join().unwrap())
        });
        assert!(successes.iter().sum::<usize>() > REQUESTS / 4, "{successes:?}");

        let mut entries = Vec::new();
        for list in ["volumes", "snapshots"] {
            for each in get(site, list).as_array().unwrap() {
                assert!(each["state"] == "online" || each["state"] == "ready", "{each}");
                assert!(image(each) == padded(&data, each["size"].as_u64().unwrap()), "{each}");
                entries.push(format!("{list}/{}", each["name"].as_str().unwrap()));
            }
        }
        assert_eq!(files(&site.path(POOL)), files_of(&entries));
        expect_ok(site);
    });
}
