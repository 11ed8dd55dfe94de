//! Sizes as people type them.

#![forbid(unsafe_code)]

/// No machine holds a buffer past this, and sums of such sizes cannot overflow.
const LARGEST: u64 = 1 << 44;

/// Reads `8`, `64k`, `1.5M` or `64 MiB`. Every unit is a power of 1024.
pub fn parse(text: &str) -> Result<usize, String> {
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    let number = text.trim_end_matches(char::is_alphabetic);
    let shift = match &text[number.len()..] {
        "" | "b" => Some(0),
        "k" | "kb" | "ki" | "kib" => Some(10),
        "m" | "mb" | "mi" | "mib" => Some(20),
        "g" | "gb" | "gi" | "gib" => Some(30),
        "t" | "tb" | "ti" | "tib" => Some(40),
        _ => None,
    };
    let bytes =
        shift.zip(number.trim().parse::<f64>().ok()).map(|(shift, number)| number * (1u64 << shift) as f64);
    match bytes {
        Some(bytes) if bytes > LARGEST as f64 => Err("the largest size is 16T".into()),
        Some(bytes) if bytes >= 0.0 && (bytes.fract() == 0.0 || shift > Some(0)) => Ok(bytes as usize),
        _ => Err("give a size such as 8, 64K or 1.5MiB".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, bytes) in [("0", 0), ("8b", 8), ("64M", 64 << 20), (" 64 MiB ", 64 << 20), ("1.5k", 1536)]
        {
            assert_eq!(parse(text), Ok(bytes), "{text}");
        }
        for text in ["", "M", "-1", "0.5", "nan", "inf", "1e30", "17T", "8 parsecs", "é"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
