//! Sizes and durations as people write them.

use std::time::Duration;

/// The longest duration that [`parse_duration`] accepts: a year.
pub const MAX_DURATION_SECS: u64 = 365 * 24 * 3600;

/// Reads a size such as `4GiB`, `4G`, `1.5 gb` or `4096`. Every unit is a power of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let bad = || format!("{text:?} is not a size; write it like 4GiB, 512M or 65536");
    let (number, unit) = split(text);
    let prefix = unit.strip_suffix("ib").filter(|prefix| !prefix.is_empty());
    let shift = match prefix.or(unit.strip_suffix('b')).unwrap_or(&unit) {
        "" => 0,
        "k" => 10,
        "m" => 20,
        "g" => 30,
        "t" => 40,
        _ => return Err(bad()),
    };
    let bytes = scale(number, 1 << shift).ok_or_else(bad)?;
    u64::try_from(bytes).map_err(|_| format!("{text:?} is too large a size"))
}

/// Reads a duration such as `500ms`, `2s`, `1.5m` or `1h`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let bad = || format!("{text:?} is not a duration; write it like 500ms, 2s or 1m");
    let (number, unit) = split(text);
    let unit_nanos = match unit.as_str() {
        "ns" => 1,
        "us" | "µs" => 1_000,
        "ms" => 1_000_000,
        "" | "s" | "sec" | "secs" | "second" | "seconds" => 1_000_000_000,
        "m" | "min" | "mins" | "minute" | "minutes" => 60_000_000_000,
        "h" | "hour" | "hours" => 3_600_000_000_000,
        _ => return Err(bad()),
    };
    let nanos = scale(number, unit_nanos).ok_or_else(bad)?;
    if nanos > u128::from(MAX_DURATION_SECS) * 1_000_000_000 {
        return Err(format!("{text:?} is longer than a year"));
    }
    Ok(Duration::from_nanos(nanos as u64))
}

/// Writes a size for people to read, such as `4 GiB` or `1.5 MiB`.
pub fn format_size(bytes: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = bytes.max(1).ilog2() / 10;
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!("{} {}", number.trim_end_matches(".0"), UNITS[power as usize])
}

fn split(text: &str) -> (&str, String) {
    let text = text.trim();
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    (&text[..end], text[end..].trim_start().to_ascii_lowercase())
}

/// A decimal number times `unit`, rounded down.
fn scale(number: &str, unit: u128) -> Option<u128> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    Some(digits.checked_mul(unit)? / 10u128.checked_pow(fraction.len().try_into().ok()?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_in_every_usual_spelling() {
        for text in ["4GiB", "4G", "4g", "4 GB", " 4096MiB ", "4294967296", "4294967296B", "4.0gib"]
        {
            assert_eq!(parse_size(text), Ok(4 << 30), "{text}");
        }
        assert_eq!(parse_size("1.5K"), Ok(1536));
        for text in ["", "G", "-1", "4X", "4iB", "1.2.3", ".", "1e9", "4,096", "99999999999T"] {
            assert!(parse_size(text).unwrap_err().contains(text), "{text}");
        }
    }

    #[test]
    fn durations_are_read_in_every_usual_spelling() {
        for text in ["1500ms", "1.5s", "1.5", "0.025 min", "1500000us"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(1500)), "{text}");
        }
        for text in ["", "s", "-2s", "2 weeks", "NaN", "9999999999h"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_written_in_the_largest_unit_that_fits() {
        let written = [0, 1000, 1536, 10 << 20, 4 << 30, u64::MAX].map(format_size);
        assert_eq!(written, ["0 B", "1000 B", "1.5 KiB", "10 MiB", "4 GiB", "16 EiB"]);
    }
}
