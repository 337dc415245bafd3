//! Sizes, durations and partition keys as people write them.

use std::time::Duration;

/// The longest duration that [`parse_duration`] accepts: a year.
pub const MAX_DURATION_SECS: u64 = 365 * 24 * 3600;

/// Reads a size such as `4GiB`, `4G`, `1.5 gb` or `4096`. Every unit is a power of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let bad = || format!("{text:?} is not a size; write it like 4GiB, 512M or 65536");
    // The parser wraps round on some numbers of over 20 digits.
    let (number, unit) = split(text).filter(|(number, _)| number.len() <= 20).ok_or_else(bad)?;
    if unit.starts_with('i') {
        return Err(bad());
    }
    let parsed = parse_size::Config::new().with_binary().parse_size(format!("0{number}{unit}"));
    parsed.map_err(|error| match error {
        parse_size::Error::PosOverflow => format!("{text:?} is too large a size"),
        _ => bad(),
    })
}

/// Reads a duration such as `500ms`, `2s`, `1.5m`, `1h` or `7d`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let bad = || format!("{text:?} is not a duration; write it like 500ms, 2s or 1m");
    let (number, unit) = split(text).ok_or_else(bad)?;
    // Given the number too, the parser would refuse any fraction that it has to round.
    let unit =
        humantime::parse_duration(&format!("1{}", if unit.is_empty() { "s" } else { &unit }));
    let (number, unit) = number.parse::<f64>().ok().zip(unit.ok()).ok_or_else(bad)?;
    let duration = Duration::try_from_secs_f64(number * unit.as_secs_f64()).ok();
    duration
        .filter(|duration| *duration <= Duration::from_secs(MAX_DURATION_SECS))
        .ok_or_else(|| format!("{text:?} is longer than a year of 365 days"))
}

/// Reads an InfiniBand partition key. It must have its `0x`, since `8001` could be in either base.
pub fn parse_pkey(text: &str) -> Result<u16, String> {
    let digits = text.trim().to_ascii_lowercase();
    let key = digits.strip_prefix("0x").and_then(|digits| u16::from_str_radix(digits, 16).ok());
    key.ok_or_else(|| format!("{text:?} is not a partition key; write it like 0x8001"))
}

/// Writes a size for people to read, such as `4 GiB` or `1.5 MiB`.
pub fn format_size(bytes: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = bytes.max(1).ilog2() / 10;
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!("{} {}", number.trim_end_matches(".0"), UNITS[power as usize])
}

/// One number, and one unit in lower case: `5M` is five minutes, and not five months.
fn split(text: &str) -> Option<(&str, String)> {
    let number = text.trim().trim_end_matches(char::is_alphabetic);
    let (number, unit) = (number.trim_end(), text.trim()[number.len()..].to_ascii_lowercase());
    let digits = number.replacen('.', "", 1);
    (!digits.is_empty() && digits.bytes().all(|b| b.is_ascii_digit())).then_some((number, unit))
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
        assert_eq!(["1.5K", ".5k", "2.K"].map(parse_size), [Ok(1536), Ok(512), Ok(2048)]);
        assert!(parse_size("184467440737095516159").is_err());
        for text in ["", "G", "-1", "4X", "4iB", "1.2.3", ".", "1e9", "4,096", "99999999999T"] {
            assert!(parse_size(text).unwrap_err().contains(text), "{text}");
        }
    }

    #[test]
    fn durations_are_read_in_every_usual_spelling() {
        for text in ["1500ms", "1.5s", "1.5", "0.025 min", "1500000us", ".025M", "1.5 S"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(1500)), "{text}");
        }
        assert_eq!(parse_duration("0.0001h"), Ok(Duration::from_millis(360)));
        assert_eq!(parse_duration("0.3333333333333333"), Ok(Duration::from_nanos(333_333_333)));
        assert_eq!(parse_duration("7d"), Ok(Duration::from_secs(7 * 24 * 3600)));
        for text in ["", "s", "-2s", "2 fortnights", "2h30m", "366d", "NaN", "9999999999h"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_partition_key_is_in_hex_and_says_so() {
        assert_eq!(["0x8001", "0XFFFF"].map(parse_pkey), [Ok(0x8001), Ok(0xffff)]);
        assert!(["8001", "0x", "0x10000"].iter().all(|text| parse_pkey(text).is_err()));
    }

    #[test]
    fn sizes_are_written_in_the_largest_unit_that_fits() {
        let written = [0, 1000, 1536, 10 << 20, 4 << 30, u64::MAX].map(format_size);
        assert_eq!(written, ["0 B", "1000 B", "1.5 KiB", "10 MiB", "4 GiB", "16 EiB"]);
    }
}
