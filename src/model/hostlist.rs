//! Slurm's range notation: `gpu[01-03,07]`, `/dev/nvidia[1,3]`, `0-3,8`.

use std::ops::RangeInclusive;

/// Larger than any cluster; keeps `n[0-99999999999]` from eating memory.
const MAX_ITEMS: usize = 100_000;

/// `None` if the list is malformed or longer than any real one.
pub fn expand(list: &str) -> Option<Vec<String>> {
    let mut names = Vec::new();
    for item in split_outside(list, '[', ']') {
        names.extend(expand_item(item.trim())?);
        if names.len() > MAX_ITEMS {
            return None;
        }
    }
    Some(names)
}

/// Splits at the commas that stand outside brackets.
pub fn split_outside(list: &str, open: char, close: char) -> impl Iterator<Item = &str> {
    let mut inside = false;
    list.split(move |c| {
        inside = (inside || c == open) && c != close;
        c == ',' && !inside
    })
    .filter(|item| !item.is_empty())
}

fn expand_item(mut item: &str) -> Option<Vec<String>> {
    let mut names = vec![String::new()];
    while let Some((prefix, rest)) = item.split_once('[') {
        let (ranges, suffix) = rest.split_once(']')?;
        let mut longer = Vec::new();
        for name in &names {
            for text in ranges.split(',') {
                let width = text.split('-').next()?.trim().len();
                longer.extend(range(text)?.map(|number| format!("{name}{prefix}{number:0width$}")));
                if longer.len() > MAX_ITEMS {
                    return None;
                }
            }
        }
        (names, item) = (longer, suffix);
    }
    (!item.contains(']')).then(|| names.into_iter().map(|name| name + item).collect())
}

fn range(text: &str) -> Option<RangeInclusive<u32>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last): (u32, u32) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
    (first <= last && ((last - first) as usize) < MAX_ITEMS).then_some(first..=last)
}

/// Reads `0-3,8`.
pub fn numbers(list: &str) -> Option<Vec<u32>> {
    expand_item(&format!("[{}]", list.trim()))?.iter().map(|number| number.parse().ok()).collect()
}

/// The reverse of [`expand`], keeping the order.
pub fn compress<S: AsRef<str>>(names: &[S]) -> String {
    let parts: Vec<(&str, &str)> = names
        .iter()
        .map(|name| name.as_ref().split_at(name.as_ref().trim_end_matches(|c: char| c.is_ascii_digit()).len()))
        .collect();
    let follows =
        |a: &str, b: &str| a.parse::<u32>().is_ok_and(|number| format!("{:01$}", u64::from(number) + 1, a.len()) == b);
    let groups = parts.chunk_by(|a, b| a.0 == b.0 && !a.1.is_empty() && !b.1.is_empty()).map(|group| {
        if let [(prefix, digits)] = group {
            return format!("{prefix}{digits}");
        }
        let ranges: Vec<String> = group
            .chunk_by(|a, b| follows(a.1, b.1))
            .map(|run| match run {
                [first, .., last] => format!("{}-{}", first.1, last.1),
                _ => run[0].1.to_owned(),
            })
            .collect();
        format!("{}[{}]", group[0].0, ranges.join(","))
    });
    groups.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_expand_and_compress_again() {
        let list = "gpu_a[08-10,12],login,n[9-10]";
        let names = expand(list).unwrap();
        assert_eq!(names, ["gpu_a08", "gpu_a09", "gpu_a10", "gpu_a12", "login", "n9", "n10"]);
        assert_eq!(compress(&names), list);
        assert_eq!(expand("r[1-2]n[1-2]-ib").unwrap(), ["r1n1-ib", "r1n2-ib", "r2n1-ib", "r2n2-ib"]);
        assert_eq!(numbers("0-2,8\n").unwrap(), [0, 1, 2, 8]);
    }

    #[test]
    fn malformed_and_huge_lists_are_refused() {
        for list in ["n[1-", "n1]", "n[3-1]", "n[a]", "n[0-4000000000]", "a[1-999]b[1-999]"] {
            assert_eq!(expand(list), None, "{list}");
        }
    }
}
