//! Renewing a certificate, and what is said of one that is bad or old.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use super::*;

fn check(site: &Site) -> String {
    let output = site.command("check").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Waits until the listener has a problem with this cause, or none if that is empty.
#[track_caller]
fn expect_problem(appliance: &Appliance<'_>, cause: &str) {
    appliance.status_when(cause, |status| {
        let problems = status["problems"].as_array().unwrap().iter();
        let mut causes =
            problems.filter(|it| it["resource"] == "listener s3").map(|it| it["cause"].as_str().unwrap());
        if cause.is_empty() { causes.next().is_none() } else { causes.any(|it| it.contains(cause)) }
    });
}

#[test]
fn a_reload_takes_a_renewed_certificate_and_drops_no_request() {
    let site = https_site();
    let (_appliance, memory) = (serve(&site), Memory::new(1 << 20).unwrap());
    // It trusts only the first certificate, so it could not connect again unnoticed.
    let bucket = Bucket::open(&bucket_url(&site, "https"), &memory, &options(&site, "ca.pem")).unwrap();
    let (rounds, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
    let load = || {
        let mut buffer = memory.buffer(1 << 20).unwrap();
        while !is_over.load(Ordering::Relaxed) {
            bucket.put("key", &buffer, buffer.len()).unwrap();
            bucket.get("key", 0, &mut buffer).unwrap();
            rounds.fetch_add(1, Ordering::Relaxed);
        }
    };
    let expect_progress = || {
        let before = rounds.load(Ordering::Relaxed);
        wait_for("more requests", || (rounds.load(Ordering::Relaxed) > before + 1).then_some(()));
    };
    let renew = || {
        expect_progress();
        issue(&site, "second.pem", (-1, 90));
        open(&site, "ca.pem").unwrap();
        done(&site, "POST reload", NONE);
        assert!(open(&site, "second.pem").is_ok() && open(&site, "ca.pem").is_err());
        expect_progress();

        issue(&site, "third.pem", (-1, 90));
        shell(&site, "cat key.pem cert.pem >both.pem; rm key.pem cert.pem");
        rewrite(&site, |text| text.replace("cert.pem", "both.pem").replace("key.pem", "both.pem"));
        done(&site, "POST reload", NONE);
        open(&site, "third.pem").unwrap();
        expect_progress();
    };
    thread::scope(|scope| {
        scope.spawn(load);
        let outcome = scope.spawn(renew).join();
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
}

#[test]
fn a_bad_certificate_is_refused_by_its_line_and_leaves_the_old_one_in_service() {
    let site = https_site();
    shell(&site, "cp cert.pem good.pem; cp key.pem good.key");
    let appliance = serve(&site);
    let line = |field| {
        let config = fs::read_to_string(site.path("rocewell.toml")).unwrap();
        format!("toml:{}: ", 1 + config.lines().position(|line| line.starts_with(field)).unwrap())
    };
    let expect_refusal = |field, cause| {
        let said = refusal(site.admin(&["reload"]));
        assert!(said.contains(&line(field)) && said.contains(cause), "{cause} in {said}");
        open(&site, "ca.pem").unwrap();
    };
    for (damage, field, cause) in [
        ("cp good.key key.pem", "tls_cert_file", "does not match the key"),
        (
            "cat new.pem cert.pem >swapped; mv swapped cert.pem",
            "tls_cert_file",
            "the server's own comes first",
        ),
        ("truncate -s 200 cert.pem", "tls_cert_file", "does not hold a certificate"),
        ("sed -i 3d cert.pem", "tls_cert_file", "is damaged"),
        ("sed -i 's/PRIVATE/ENCRYPTED PRIVATE/' key.pem", "tls_key_file", "unencrypted private key"),
        ("sed -i 2d key.pem", "tls_key_file", "is damaged"),
        ("rm key.pem", "tls_key_file", "cannot read"),
    ] {
        issue(&site, "new.pem", (-1, 90));
        shell(&site, damage);
        expect_refusal(field, cause);
        let said = refusal(site.command("check").output().unwrap());
        assert!(said.lines().count() == 1 && said.contains(&line(field)) && said.contains(cause), "{said}");
    }
    for (days, cause) in [((-9, -1), "expired at"), ((1, 90), "is not valid until")] {
        issue(&site, "new.pem", days);
        expect_refusal("tls_cert_file", cause);
    }

    shell(&site, "cp good.pem cert.pem");
    expect_problem(&appliance, "does not match the key");
    appliance.crash("control");
    expect_problem(&appliance, "refuses every connection");
    assert!(open(&site, "ca.pem").is_err());
    expect_logged(&site, "there is no certificate to present");
    shell(&site, "cp good.key key.pem");
    expect_problem(&appliance, "");
    open(&site, "ca.pem").unwrap();
}

#[test]
fn check_and_health_warn_of_a_certificate_that_has_expired_or_soon_will() {
    let site = https_site();
    issue(&site, "ca.pem", (-9, -1));
    let appliance = serve(&site);
    expect_problem(&appliance, "its certificate expired at");
    expect_in(&check(&site), "advice    the certificate of listener s3 expired at");
    done(&site, "POST reload", NONE);

    issue(&site, "ca.pem", (-1, 13));
    done(&site, "POST reload", NONE);
    expect_problem(&appliance, "its certificate expires soon");
    assert_eq!(appliance.status()["health"], "degraded");
    expect_in(&check(&site), "advice    the certificate of listener s3 expires soon");

    issue(&site, "ca.pem", (-1, 15));
    done(&site, "POST reload", NONE);
    appliance.status_when("health", |status| status["health"] == "ok");
    let said = check(&site);
    assert!(
        said.contains(&format!("listener s3: for {}, until", site.ip)) && !said.contains("expire"),
        "{said}"
    );
}

#[test]
fn the_admin_apis_certificate_is_watched_too() {
    let site = Site::new(&[FILES]);
    issue(&site, "ca.pem", (-1, 3));
    expect_in(&check(&site), "advice    the certificate of admin expires soon");
    let _appliance = site.spawn();
    let mut status = rocewell();
    status.args(["status", "--json", "--admin", &format!("https://{}", site.address(9420))]);
    status.env("SSL_CERT_FILE", site.path("ca.pem"));
    wait_for("the warning", || {
        let status: Value = serde_json::from_slice(&status.output().unwrap().stdout).ok()?;
        let problem = status["problems"].as_array()?.iter().find(|it| it["resource"] == "admin")?;
        problem["cause"].as_str()?.contains("expires soon").then_some(())
    });
}

#[test]
fn files_work_as_editors_save_them() {
    let site = https_site();
    for name in ["ca.pem", "cert.pem", "key.pem"] {
        let text = fs::read_to_string(site.path(name)).unwrap();
        fs::write(site.path(name), format!("\u{feff}  {}\r\n", text.replace('\n', " \r\n\t"))).unwrap();
    }
    shell(&site, "cat ca.pem >>cert.pem");
    let _appliance = serve(&site);
    open(&site, "ca.pem").unwrap();
}

#[test]
fn a_chain_is_served_whole_or_refused_however_it_was_joined() {
    let site = https_site();
    let [root_key, middle_key, key] = [(); 3].map(|()| KeyPair::generate().unwrap());
    let [root, middle] = ["root", "middle"].map(|name| {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, name);
        authority
    });
    fs::write(site.path("ca.pem"), root.self_signed(&root_key).unwrap().pem()).unwrap();
    let second = middle.signed_by(&middle_key, &Issuer::new(root, root_key)).unwrap().pem();
    let first = parameters(&site, (-1, 90)).signed_by(&key, &Issuer::new(middle, middle_key)).unwrap().pem();
    let (first, key) = (first.trim_end(), key.serialize_pem());
    fs::write(site.path("key.pem"), format!("{first}{key}")).unwrap();
    fs::write(site.path("cert.pem"), format!("{first}{second}")).unwrap();
    let _appliance = serve(&site);
    open(&site, "ca.pem").unwrap();
    for joint in [" ", "\u{feff}", "\r", "subject=CN=middle\n"] {
        fs::write(site.path("cert.pem"), format!("{first}{joint}{second}")).unwrap();
        done(&site, "POST reload", NONE);
        open(&site, "ca.pem").unwrap();
    }
    for damaged in [&second[1..], &second[..200], &second.replace(second.lines().nth(2).unwrap(), "")] {
        fs::write(site.path("cert.pem"), format!("{first}\n{damaged}")).unwrap();
        expect_in(&refusal(site.admin(&["reload"])), "a certificate of the chain in");
    }
}

#[test]
fn a_restart_replaces_a_valid_certificate_with_one_that_is_not_only_by_force() {
    let site = https_site();
    let appliance = serve(&site);
    for (days, cause) in [((1, 90), "is not valid until"), ((-9, -1), "expired at")] {
        issue(&site, "new.pem", days);
        let said = refusal(site.command("restart").output().unwrap());
        assert!(said.contains(cause) && said.contains("--force"), "{said}");
        expect_problem(&appliance, cause);
        open(&site, "ca.pem").unwrap();
    }
    // Once it is in service, it stands in the way of no restart.
    for flags in [&["--force"][..], &[]] {
        let output = site.command("restart").args(flags).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        expect_problem(&appliance, "its certificate expired at");
    }
}

#[test]
fn a_listener_of_the_apis_keeps_its_valid_certificate_too() {
    let site = Site::new(&[]);
    issue(&site, "ca.pem", (-1, 90));
    let appliance = serve(&site);
    let listener = json!({
        "protocol": "s3", "address": site.address(9000), "rdma": false,
        "tls_cert_file": site.path("cert.pem"), "tls_key_file": site.path("key.pem"),
    });
    done(&site, "PUT listeners/s3", listener);
    issue(&site, "new.pem", (-9, -1));
    done(&site, "POST reload", NONE);
    expect_problem(&appliance, "stays in service only until the next restart: the certificate in");
    expect_in(&refusal(site.command("restart").output().unwrap()), "expired at");
}
