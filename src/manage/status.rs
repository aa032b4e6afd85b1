//! `rocewell status`

use serde_json::Value;

use super::admin::Api;
use super::failure::{Code, Failure};
use super::print;
use super::table::{BUCKETS, EXPORTS, LISTENERS, POOLS, VOLUMES, cell, lines, table};

pub fn run(api: &Api, must_be_ok: bool) -> Result<(), Failure> {
    let status = api.send("GET", "status", None)?;
    print(&if api.json { format!("{status:#}\n") } else { summary(&status) })?;
    match must_be_ok && status["health"] != "ok" {
        true => Err(Failure::new(Code::Unhealthy, format!("the appliance is {}", cell(&status["health"])))),
        false => Ok(()),
    }
}

fn summary(status: &Value) -> String {
    let rows = |name: &str| status[name].as_array().map_or(&[][..], Vec::as_slice);
    let processes = ["supervisor", "control", "dataplane"]
        .map(|name| format!("{name} {}", cell(&status["processes"][name])));
    let mut text = format!(
        "rocewell {}: {}\nprocesses    {}\ncores        {}\nconnections  {}\n",
        cell(&status["version"]),
        cell(&status["health"]),
        processes.join(", "),
        cell(&rows("cores").iter().map(|core| core["cpu"].clone()).collect()),
        cell(&status["connections"]),
    );
    if status["gateway"]["drained"] == true {
        text += "gateway      drained; `rocewell gateway resume` ends that\n";
    }
    text.extend(rows("notices").iter().map(|notice| format!("notice       {}\n", cell(notice))));
    for problem in rows("problems") {
        let cause = lines(&problem["cause"]).join("\n             ");
        let (resource, cure) = (cell(&problem["resource"]), cell(&problem["cure"]));
        text += &format!("problem      {resource}: {cause}\n  cure       {cure}\n");
    }
    for (name, columns, is_shown_empty) in [
        ("listeners", LISTENERS, true),
        ("pools", POOLS, false),
        ("volumes", VOLUMES, true),
        ("exports", EXPORTS, true),
        ("buckets", BUCKETS, false),
    ] {
        if is_shown_empty || !rows(name).is_empty() {
            text += &format!("\n{name}\n{}", table(columns, rows(name)));
        }
    }
    text
}
