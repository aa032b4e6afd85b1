//! `rocewell cp`, `ls` and `rm`.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};

use rocewell::block::Disk;
use rocewell::object::{Bucket, Options};

use support::direct::{direct_url, every_url};
use support::s3::*;

/// Longer than one chunk and one part.
const LONG: usize = (17 << 20) + 5;

fn volume(name: &str, size: &str) -> String {
    format!(
        "[[volume]]\nname = '{name}'\nbackend = 'file'\npath = '{name}.img'\nsize = '{size}'\n\
         [[export]]\nname = '{name}'\nvolumes = ['{name}']\nhosts = ['nqn.2026-12.io.rocewell:client']\n"
    )
}

fn command(site: &Site, arguments: &[&str]) -> Command {
    let mut command = rocewell();
    command.args(arguments).current_dir(site.path(".")).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.env("AWS_ACCESS_KEY_ID", "writer").env("AWS_SECRET_ACCESS_KEY", SECRET);
    command
}

#[track_caller]
fn succeeds(site: &Site, arguments: &[&str]) -> String {
    let output = command(site, arguments).output().unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn fails(site: &Site, arguments: &[&str], cause: &str) -> String {
    let said = refusal(command(site, arguments).output().unwrap());
    assert!(said.contains(cause), "{said}");
    said
}

fn bucket(site: &Site) -> Bucket {
    Bucket::connect(&bucket_url(site, "http"), &Options::new("writer", SECRET)).unwrap()
}

fn keys(site: &Site) -> Vec<String> {
    bucket(site).list("").map(|entry| entry.unwrap().key().to_owned()).collect()
}

fn partial_files(site: &Site) -> usize {
    let names = fs::read_dir(site.path(".")).unwrap().map(|entry| entry.unwrap().file_name());
    names.filter(|name| name.to_string_lossy().ends_with(".partial")).count()
}

fn allocated(site: &Site, name: &str) -> u64 {
    fs::metadata(site.path(name)).unwrap().blocks() * 512
}

/// Returns once it has begun to write a file.
fn begin(site: &Site, from: &str, to: &str) -> Child {
    let child = command(site, &["cp", from, to]).spawn().unwrap();
    wait_for("the partial file", || (partial_files(site) == 1).then_some(()));
    child
}

#[test]
fn a_file_goes_to_an_object_and_back_by_either_transport() {
    let site = s3_site(&[]);
    let _appliance = serve(&site);
    for (way, length, said) in [("rdma", LONG, "by RDMA"), ("http", 5000, "by HTTP"), ("rdma", 0, "by RDMA")]
    {
        let (data, url) = (random(length), bucket_url(&site, way));
        fs::write(site.path("a b%20"), &data).unwrap();
        assert!(succeeds(&site, &["cp", "a b%20", &format!("{url}/in/")]).contains(said));
        assert!(api(&site, "reader").get("in/a%20b%2520") == data);
        assert!(succeeds(&site, &["cp", &format!("{url}/in/a b%20"), "back"]).contains(said));
        assert!(fs::read(site.path("back")).unwrap() == data);
    }
    fails(&site, &["cp", &format!("{}/absent", bucket_url(&site, "http")), "new"], "no object");
    shell(&site, "mkfifo pipe; chmod 640 back; ln -s back link");
    fails(&site, &["cp", "back", "pipe"], "not a regular file");
    fails(&site, &["cp", "pipe", "new"], "neither a regular file");
    fails(&site, &["cp", "state", "new"], "-r");
    assert!(!site.path("new").exists() && partial_files(&site) == 0);
    succeeds(&site, &["cp", "secret", "link"]);
    shell(&site, "cmp secret back; test -L link; test $(stat -c %a back) = 640");
}

#[test]
fn a_damaged_object_is_noticed_whatever_its_kind_of_checksum() {
    let site = s3_site(&[]);
    let (_appliance, api, data) = (serve(&site), api(&site, "writer"), random(LONG));
    let url = bucket_url(&site, "rdma") + "/key";
    let send =
        |request: &str, headers: &Headers, body: &[u8]| api.attempt(request, headers, body).unwrap().ok();
    for (algorithm, is_in_parts) in
        [("CRC64NVME", false), ("CRC32", false), ("CRC32", true), ("SHA256", true)]
    {
        let asked = Headers::default().with("x-amz-checksum-algorithm", algorithm);
        if is_in_parts {
            let begun = send("POST /models/key?uploads=", &asked, &[]);
            let (id, mut list) = (&begun.text().split_once("<UploadId>").unwrap().1[..32], String::new());
            for (number, part) in (1..).zip([&data[..6 << 20], &data[6 << 20..17 << 20], &data[17 << 20..]]) {
                let stored =
                    send(&format!("PUT /models/key?partNumber={number}&uploadId={id}"), &asked, part);
                list += &format!(
                    "<Part><PartNumber>{number}</PartNumber><ETag>{}</ETag></Part>",
                    stored.header("etag")
                );
            }
            let list = format!("<CompleteMultipartUpload>{list}</CompleteMultipartUpload>");
            send(&format!("POST /models/key?uploadId={id}"), &Headers::default(), list.as_bytes());
        } else {
            send("PUT /models/key", &asked, &data);
        }
        succeeds(&site, &["cp", &url, "copy"]);
        let body = File::options().read(true).write(true).open(&bodies(&site)[0]).unwrap();
        let mut byte = [0];
        body.read_exact_at(&mut byte, 3).unwrap();
        body.write_all_at(&[!byte[0]], 3).unwrap();
        fails(&site, &["cp", &url, "copy"], "do not match its checksum");
        assert!(fs::read(site.path("copy")).unwrap() == data && partial_files(&site) == 0);
        bucket(&site).delete("key").unwrap();
        wait_for("its bodies to go", || bodies(&site).is_empty().then_some(()));
    }
}

#[test]
fn private_directories_stay_private() {
    let site = site(&[]);
    shell(
        &site,
        "mkdir -p in/open/closed; echo >in/open/closed/file; chmod 700 in in/open/closed; chmod 550 in/open",
    );
    succeeds(&site, &["cp", "-r", "in", "new/out"]);
    let others =
        ["", "open/closed"].map(|name| site.path("new/out").join(name).metadata().unwrap().mode() & 0o77);
    assert_eq!(others, [0, 0]);
    shell(&site, "diff -r in new/out; chmod 700 in/open");
}

#[test]
fn a_volume_is_backed_up_and_restored_with_its_holes() {
    let site = s3_site(&[
        DIRECT_LISTENER,
        &volume("old", "20MiB"),
        &volume("new", "20MiB"),
        &volume("small", "1MiB"),
    ]);
    let _appliance = serve(&site);
    let ([old, new], object) =
        (["old", "new"].map(|name| every_url(&site, name)), bucket_url(&site, "rdma") + "/backup");
    let mut disk = Disk::open(&old[0]).unwrap();
    [0, 16 * MIB - 4096].into_iter().for_each(|offset| disk.write_at(&random(64 << 10), offset).unwrap());
    for (url, said) in old.iter().zip(["by RDMA", "by RDMA", "by TCP"]) {
        assert!(succeeds(&site, &["cp", url, "backup"]).contains(said));
        shell(&site, "cmp old.img backup; test $(stat -c %a backup) = 600");
        assert!(allocated(&site, "backup") < MIB);
    }
    succeeds(&site, &["cp", &old[1], &object]);
    succeeds(&site, &["cp", &object, &new[0]]);
    shell(&site, "cmp old.img new.img");

    Disk::open(&new[2]).unwrap().write_at(&random(8192), 5 * MIB).unwrap();
    fails(&site, &["cp", "backup", &new[1]], "Add --yes");
    shell(&site, "! cmp -s old.img new.img");
    assert!(command(&site, &["cp", "--yes", &old[2], &new[1]]).output().unwrap().status.success());
    shell(&site, "cmp old.img new.img");
    assert!(allocated(&site, "new.img") < MIB);

    let small = direct_url(&site, "small");
    fails(&site, &["cp", "--yes", "backup", &small], "has 1048576 bytes");
    succeeds(&site, &["cp", "secret", &small]);
    shell(&site, "cp secret padded; truncate -s 1M padded; cmp padded small.img");
    assert!(succeeds(&site, &["ls", &small]).contains("1048576  small: namespace 1, blocks of 4096"));
    fails(&site, &["rm", "-r", "--yes", &small], "volume delete");
}

#[test]
fn a_tree_goes_there_and_back_and_no_key_leaves_the_destination() {
    let site = s3_site(&[]);
    let _appliance = serve(&site);
    let url = bucket_url(&site, "rdma") + "/tree";
    shell(
        &site,
        "mkdir -p in/a/b outside; for n in 1 2 3 4 5 é; do echo $n >in/a/b/$n; done; : >in/empty; ln -s a/b/1 in/link",
    );
    assert!(succeeds(&site, &["cp", "-r", "in", &url]).contains("8 files"));
    bucket(&site).put_from("tree-not/x", b"x").unwrap();
    succeeds(&site, &["cp", "-r", &url, "deep/out"]);
    succeeds(&site, &["cp", "-r", "in", "in-again"]);
    shell(&site, "diff -r in-again deep/out; diff -r in deep/out");

    let absolute = format!("tree/{}", site.path("outside/absolute").display());
    for key in ["tree/../../outside/x", "tree/a/../../x", &absolute, "tree/trap/x", "tree/planted"] {
        bucket(&site).put_from(key, b"x").unwrap();
    }
    bucket(&site).put_from("tree/marked/", b"").unwrap();
    symlink(site.path("outside"), site.path("deep/out/trap")).unwrap();
    let said = fails(&site, &["cp", "-r", &url, "deep/out"], "lacks 4 of");
    assert_eq!(said.matches("not a path inside").count(), 3, "{said}");
    shell(&site, "test -d deep/out/marked; rm deep/out/planted; ln -s ../../outside/y deep/out/planted");
    fails(&site, &["cp", "-r", &url, "deep/out"], "not a regular file");
    bucket(&site).put_from("tree/..", b"x").unwrap();
    fails(&site, &["cp", &format!("{url}/.."), "deep/out"], "not a path inside");
    shell(&site, "rmdir outside; test $(ls deep) = out");
}

#[test]
fn ls_and_rm_keep_to_what_was_named() {
    let site = s3_site(&[]);
    let _appliance = serve(&site);
    let url = |key: &str| format!("{}/{key}", bucket_url(&site, "http"));
    for key in ["logs", "logs-old/1", "logs/1", "logs/deep/\x1b[2J\n"] {
        bucket(&site).put_from(key, b"abc").unwrap();
    }
    let names = |arguments: &[&str]| {
        Vec::from_iter(succeeds(&site, arguments).lines().map(|line| line[38..].to_owned()))
    };
    assert_eq!(names(&["ls", &url("")]), ["logs", "logs-old/", "logs/"]);
    assert_eq!(names(&["ls", &url("logs")]), ["logs", "logs/"]);
    bucket(&site).put_from("logs/", b"").unwrap();
    assert_eq!(names(&["ls", &url("logs/")]), ["1", "deep/"]);
    bucket(&site).delete("logs/").unwrap();
    assert_eq!(names(&["ls", "-r", &url("logs/")]), ["1", "deep/\\u{1b}[2J\\n"]);
    let entry: Value = serde_json::from_str(&succeeds(&site, &["ls", "--json", &url("logs/1")])).unwrap();
    assert_eq!((&entry["name"], &entry["size"]), (&json!("logs/1"), &json!(3)));
    fails(&site, &["ls", &url("log")], "no such object");

    fails(&site, &["rm", &url("logs/")], "with -r");
    fails(&site, &["rm", "-r", &url("log")], "no such object");
    fails(&site, &["rm", "-r", &url("")], "Add --yes");
    assert_eq!(succeeds(&site, &["rm", "-r", &url("logs")]), "removed 3 objects\n");
    assert_eq!(keys(&site), ["logs-old/1"]);
    assert!(command(&site, &["rm", "-r", "--yes", &url("")]).output().unwrap().status.success());
    assert!(keys(&site).is_empty());

    shell(&site, "mkdir -p tree/sub kept; touch tree/sub/a kept/b; ln -s ../kept tree/link; ln -s kept link");
    assert_eq!(names(&["ls", "-r", "tree"]), ["link", "sub/", "sub/a"]);
    fails(&site, &["rm", "tree"], "with -r");
    fails(&site, &["rm", "-r", "tree/sub/.."], "does not remove");
    succeeds(&site, &["rm", "-r", "tree", "link/"]);
    shell(&site, "test -f kept/b; test ! -e tree; test ! -L link");
}

#[test]
fn a_source_that_changes_or_a_signal_leaves_the_old_file() {
    // Each pass over the volume takes seconds.
    let slow = volume("slow", "32MiB").replace("[[export]]", "max_bandwidth = '10MiB'\n[[export]]");
    let site = s3_site(&[&slow]);
    let _appliance = serve(&site);
    let url = site.url("tcp", "slow");
    fs::write(site.path("copy"), "old").unwrap();

    let child = begin(&site, &url, "copy");
    signal(child.id(), Signal::INT);
    assert_eq!(child.wait_with_output().unwrap().status.signal(), Some(libc::SIGINT));
    assert_eq!(partial_files(&site), 0);

    let (mut child, mut disk) = (begin(&site, &url, "copy"), Disk::open(&url).unwrap());
    while child.try_wait().unwrap().is_none() {
        disk.write_at(&random(4096), 0).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    assert!(refusal(child.wait_with_output().unwrap()).contains("changed while it was read"));

    let file = File::create(site.path("busy")).unwrap();
    (0..32).for_each(|chunk| file.write_all_at(b"x", chunk * 16 * MIB).unwrap());
    let mut child = command(&site, &["cp", "busy", "copy"]).spawn().unwrap();
    while child.try_wait().unwrap().is_none() {
        file.write_all_at(&random(8), 0).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    assert!(refusal(child.wait_with_output().unwrap()).contains("changed while it was read"));
    assert_eq!((fs::read(site.path("copy")).unwrap(), partial_files(&site)), (b"old".to_vec(), 0));
}

#[test]
fn an_upload_that_is_interrupted_leaves_no_object_and_no_part() {
    let site = s3_site(&[]);
    let _appliance = serve(&site);
    File::create(site.path("huge")).unwrap().set_len(4096 * MIB).unwrap();
    let child = command(&site, &["cp", "huge", &bucket_url(&site, "rdma")]).spawn().unwrap();
    wait_for("a part", || (stored_bytes(&site) > 0).then_some(()));
    signal(child.id(), Signal::TERM);
    assert_eq!(child.wait_with_output().unwrap().status.signal(), Some(libc::SIGTERM));
    wait_for("the parts to go", || (stored_bytes(&site) == 0).then_some(()));
    assert!(keys(&site).is_empty());
}

#[test]
fn the_holes_of_a_file_reach_every_kind_of_destination() {
    let site = s3_site(&[&volume("disk", "34MiB")]);
    let _appliance = serve(&site);
    let (object, disk) = (bucket_url(&site, "rdma") + "/sparse", site.url("tcp", "disk"));
    shell(&site, "truncate -s 17M sparse; echo x >>sparse; truncate -s 34M sparse");
    Disk::open(&disk).unwrap().write_at(&random(4096), MIB).unwrap();
    for (from, to) in [("sparse", "plain"), ("sparse", &object), (&object, "fetched"), ("sparse", &disk)] {
        assert!(command(&site, &["cp", "--yes", from, to]).output().unwrap().status.success());
    }
    for name in ["plain", "fetched", "disk.img"] {
        shell(&site, &format!("cmp sparse {name}"));
        assert!(allocated(&site, name) < MIB);
    }
}

#[test]
fn a_terminal_is_shown_the_progress() {
    let site = Site::new(&[]);
    fs::write(site.path("a"), random(4096)).unwrap();
    shell(
        &site,
        &format!("script --quiet --return --command '{} cp a b' shown </dev/null >/dev/null", program()),
    );
    let shown = fs::read_to_string(site.path("shown")).unwrap();
    assert!(shown.contains("copying 4KiB of 4KiB (100%)") && shown.contains("verifying"), "{shown}");
}

#[test]
fn directories_that_overlap_are_refused() {
    let site = Site::new(&[]);
    shell(&site, "mkdir -p z/s y; echo outer >z/f; echo inner >z/s/f; ln -s z/s link; cp -a z before");
    for (from, to) in [
        ("z", "z/s"),
        ("z/s", "z"),
        ("z", "z/"),
        ("z", "z/new/deep"),
        ("z", "link"),
        ("link", "z"),
        ("z", "link/.."),
        ("z", "y/../z/s"),
        ("z", "absent/../link/new"),
    ] {
        fails(&site, &["cp", "-r", from, to], "overlaps");
    }
    shell(&site, "echo other >y/f; ln -s ../z/f y/g");
    fails(&site, &["cp", "-r", "y", "z"], "overlaps");
    fails(&site, &["cp", "z/s/f", "link"], "both the source and the destination");
    succeeds(&site, &["cp", "-r", "z", "z/../zz"]);
    shell(&site, "diff -r before z; diff -r before zz; test ! -e absent");
}

#[test]
fn prefixes_that_overlap_are_refused_by_any_name_of_the_server() {
    let site = s3_site(&["[[listener]]\nprotocol = 's3'\naddress = '{ip}:9001'\n"]);
    let other = site.address(9001);
    let _appliance = serve(&site);
    let url = |key: &str| format!("{}/{key}", bucket_url(&site, "rdma"));
    for key in ["z/f", "z/s/f"] {
        bucket(&site).put_from(key, key.as_bytes()).unwrap();
    }
    for (from, to) in [("z", "z/s"), ("z/s/", "z"), ("z", ""), ("", "new")] {
        fails(&site, &["cp", "-r", &url(from), &url(to)], "overlaps");
        fails(&site, &["cp", "-r", &url(from), &format!("s3+http://{other}/models/{to}")], "overlaps");
    }
    fails(&site, &["cp", "-r", &url("z"), &url("z/")], "overlaps");
    fails(&site, &["cp", &url("z/f"), &url("z/")], "both the source and the destination");
    succeeds(&site, &["cp", "-r", &url("z"), &url("zz")]);
    assert_eq!(keys(&site), ["z/f", "z/s/f", "zz/f", "zz/s/f"]);
    assert!(api(&site, "reader").get("z/s/f") == b"z/s/f");
}

#[test]
fn rm_removes_nothing_that_cp_passed_over() {
    let site = s3_site(&[]);
    let _appliance = serve(&site);
    let [run, tree] = ["run", "run/"].map(|key| format!("{}/{key}", bucket_url(&site, "http")));
    for key in ["run", "run/1"] {
        bucket(&site).put_from(key, b"abc").unwrap();
    }
    fails(&site, &["cp", "-r", &run, "saved"], "both an object and a tree");
    fails(&site, &["cp", "-r", &bucket_url(&site, "http"), "all"], "run: it is both an object and a tree");
    assert!(!site.path("all").exists());
    succeeds(&site, &["cp", "-r", &tree, "saved"]);
    succeeds(&site, &["rm", "-r", &tree]);
    assert!(site.path("saved/1").is_file() && keys(&site) == ["run"]);
    let said = fails(&site, &["rm", &format!("{run}-absent"), &run], "no such object");
    assert!(!said.contains("-r") && keys(&site).is_empty(), "{said}");
}

#[test]
fn a_mistyped_url_is_not_a_path() {
    let site = Site::new(&[]);
    shell(&site, "mkdir tree; touch tree/a");
    for start in ["s3+rdma:/", "s3+rdma//", "S3+RDMA:", "s3;//", "direct:/", "nvme+tcp/", "http:/", ""] {
        let mistyped = format!("{start}127.0.0.1:9000/models/x");
        let output = command(&site, &["cp", "-r", "tree", &mistyped]).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{mistyped}");
        assert!(String::from_utf8_lossy(&output.stderr).contains("begin a path with ./"));
    }
    for path in ["./s3+rdma:/x", "s3/x", "at-12:30/x", "step:1000"] {
        succeeds(&site, &["cp", "-r", "tree", path]);
        assert!(site.path(path).join("a").is_file());
    }
}

#[test]
fn a_failure_names_its_cause() {
    let site = s3_site(&[DIRECT_LISTENER, &volume("gone", "1MiB")]);
    let appliance = serve(&site);
    bucket(&site).put_from("tree/1", b"abc").unwrap();
    fails(&site, &["cp", &format!("{}/tree", bucket_url(&site, "http")), "x"], "with -r");
    assert!(!fails(&site, &["cp", "secret", "nodir/"], "there is no directory nodir").contains("partial"));
    fails(&site, &["ls", &direct_url(&site, "models").replace("direct:", "s3+rdma:")], "does not speak HTTP");
    fs::remove_file(site.path("gone.img")).unwrap();
    appliance.status_when("the loss", |status| named(&status["volumes"], "gone")["state"] == "offline");
    fails(&site, &["cp", "--reconnect", "1", &site.url("tcp", "gone"), "x"], "the volume is offline");
}
