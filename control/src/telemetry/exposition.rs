//! Reads what `/metrics` writes, and no more of Prometheus's text format than that.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Gauge,
    Counter,
    Histogram,
}

pub struct Family<'a> {
    pub name: &'a str,
    pub help: &'a str,
    pub kind: Kind,
    samples: &'a str,
}

/// One series, or all of one histogram's.
#[derive(Debug, PartialEq)]
pub struct Point<'a> {
    /// As they stand between the braces.
    pub labels: &'a str,
    /// Of a histogram, its count.
    pub value: &'a str,
    pub sum: f64,
    /// Each upper bound, with the count up to it. The last is infinite.
    pub buckets: Vec<(f64, u64)>,
}

pub fn families(page: &str) -> impl Iterator<Item = Family<'_>> {
    // A label's value has no line feed, so nothing else begins a line so.
    page.strip_prefix("# HELP ").unwrap_or_default().split("\n# HELP ").filter_map(|text| {
        let mut lines = text.splitn(3, '\n');
        let (name, help) = lines.next()?.split_once(' ')?;
        let kind = match lines.next()?.rsplit_once(' ')?.1 {
            "counter" => Kind::Counter,
            "histogram" => Kind::Histogram,
            _ => Kind::Gauge,
        };
        Some(Family { name, help, kind, samples: lines.next().unwrap_or_default() })
    })
}

impl<'a> Family<'a> {
    pub fn points(&self) -> impl Iterator<Item = Point<'a>> {
        let (mut sum, mut buckets) = (0.0, Vec::new());
        self.samples.lines().filter_map(move |line| {
            let (series, value) = line.strip_prefix(self.name)?.rsplit_once(' ')?;
            let (suffix, labels) = series.split_once('{').unwrap_or((series, "}"));
            let labels = labels.strip_suffix('}')?;
            match suffix {
                "_bucket" => buckets.push((labels.rsplit('"').nth(1)?.parse().ok()?, value.parse().ok()?)),
                "_sum" => sum = value.parse().ok()?,
                _ => return Some(Point { labels, value, sum, buckets: std::mem::take(&mut buckets) }),
            }
            None
        })
    }
}

impl Point<'_> {
    /// Its labels' names and values.
    pub fn pairs(&self) -> impl Iterator<Item = (String, String)> {
        let mut rest = self.labels;
        std::iter::from_fn(move || {
            let (name, quoted) = rest.trim_start_matches(',').split_once("=\"")?;
            let (mut characters, mut value) = (quoted.chars(), String::new());
            loop {
                value.push(match characters.next()? {
                    '"' => break,
                    '\\' => characters.next().map(|escaped| if escaped == 'n' { '\n' } else { escaped })?,
                    plain => plain,
                });
            }
            rest = characters.as_str();
            Some((name.to_owned(), value))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_labels_value_is_only_that() {
        let page = r#"# HELP empty 
# TYPE empty gauge
# HELP t How long.
# TYPE t histogram
t_bucket{host="\",le=\"9\"} 7 {\\n\n# HELP ",le="0.5"} 1
t_bucket{host="\",le=\"9\"} 7 {\\n\n# HELP ",le="+Inf"} 3
t_sum{host="\",le=\"9\"} 7 {\\n\n# HELP ",pool=""} 2.25
t_count{host="\",le=\"9\"} 7 {\\n\n# HELP ",pool=""} 3
"#;
        let [empty, times] = &Vec::from_iter(families(page))[..] else { panic!() };
        assert_eq!((empty.name, empty.kind, empty.points().count()), ("empty", Kind::Gauge, 0));
        let [point] = &Vec::from_iter(times.points())[..] else { panic!() };
        assert_eq!((point.value, point.sum), ("3", 2.25));
        assert_eq!(point.buckets, [(0.5, 1), (f64::INFINITY, 3)]);
        let pairs = [("host", "\",le=\"9\"} 7 {\\n\n# HELP "), ("pool", "")];
        assert!(point.pairs().eq(pairs.map(|(name, value)| (name.to_owned(), value.to_owned()))));
    }
}
