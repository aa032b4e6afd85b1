//! A volume that is read-only in one export, and writable in another.

use rocewell_wire::nvme::Status;
use rocewell_wire::nvme::identify::{Namespace, cns};
use support::commands::{run, shows};
use support::operator::*;

use crate::kinds::*;

/// Whether a write works, which Identify must foretell.
#[track_caller]
fn can_write(controller: &mut Controller, queue: &mut Queue, nsid: u32) -> bool {
    let status = queue.write(nsid, 1, &pattern(2, BLOCK)).status;
    let attributes = controller.identify::<Namespace>(cns::NAMESPACE, nsid).nsattr;
    let is_protected = attributes == Namespace::NSATTR_WRITE_PROTECTED;
    assert_eq!(status.cause(), if is_protected { Status::WRITE_PROTECTED } else { Status::SUCCESS });
    !is_protected
}

#[test]
fn a_backup_host_reads_what_another_writes_and_the_api_changes_that_at_once() {
    let site = site(&[]);
    let appliance = serve(&site);
    create_volume(&site, "a", "file");
    create_export(&site, &["a"]);
    shows(
        &site,
        "export create backup --volumes a=7:ro --hosts any",
        &format!("backup api {} a=7:ro ", nqn("backup")),
    );
    let mut writer = Host::new(&site, Transport::Tcp).connect("e");
    let mut backup = Host::new(&site, Transport::Rdma).connect("backup");
    let (mut writes, mut reads) = (writer.io_queue(), backup.io_queue());
    writes.write(1, 0, &pattern(1, BLOCK)).ok();
    assert!(!can_write(&mut backup, &mut reads, 7));
    assert!(reads.read(7, 0, 2) == [pattern(1, BLOCK), vec![0; BLOCK]].concat());

    // None of these says that it is to be writable.
    done(&site, "PUT exports/backup", get(&site, "exports/backup"));
    done(&site, "PUT exports/backup/volumes/a", NONE);
    done(&site, "PATCH exports/backup", json!({ "labels": { "for": "backups" } }));
    appliance.crash("control");
    assert!(!can_write(&mut backup, &mut reads, 7));
    assert!(run(&site, "config show").contains("{ name = \"a\", nsid = 7, read_only = true }"));

    run(&site, "export add-volume backup a --read-only=false");
    assert!(can_write(&mut backup, &mut reads, 7));
    done(
        &site,
        "PUT exports/backup",
        json!({ "volumes": [{ "name": "a", "read_only": true }], "hosts": "any" }),
    );
    assert!(!can_write(&mut backup, &mut reads, 7) && can_write(&mut writer, &mut writes, 1));
    run(&site, "export add-volume e a --read-only");
    assert!(!can_write(&mut writer, &mut writes, 1));
}

#[test]
fn a_reload_changes_it_and_an_export_cannot_make_a_read_only_volume_writable() {
    let site = site(&[SCRATCH]);
    let _appliance = serve(&site);
    let mut controller = Host::new(&site, Transport::Tcp).connect("scratch");
    let mut queue = controller.io_queue();
    for read_only in [true, false] {
        let entry = format!("[{{ name = 'scratch', read_only = {read_only} }}]");
        configure(&site, &[&SCRATCH.replace("['scratch']", &entry)]);
        done(&site, "POST reload", NONE);
        assert_eq!(can_write(&mut controller, &mut queue, 1), !read_only);
    }

    run(&site, "volume create fixed --backend ram --size 1M --read-only");
    create_export(&site, &[]);
    run(&site, "export add-volume e fixed --read-only=false");
    let mut controller = Host::new(&site, Transport::Tcp).connect("e");
    let mut queue = controller.io_queue();
    assert!(!can_write(&mut controller, &mut queue, 1));
}
