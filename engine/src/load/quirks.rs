//! What some devices need done otherwise, each with its reason.

use crate::settings::Prefill;

/// Applies where the architecture and the system are these, and the compiler's name begins so.
struct Quirk {
    architecture: &'static str,
    /// As [`std::env::consts::OS`] spells it.
    system: &'static str,
    compiler: &'static str,
    most_auto_chunk: usize,
    reason: &'static str,
}

const QUIRKS: [Quirk; 1] = [Quirk {
    architecture: "gfx1100",
    system: "windows",
    compiler: "hiprtc",
    most_auto_chunk: 6144,
    reason: "larger chunks have been reported to crash there",
}];

/// `prefill` as this device should have it, with a warning if that is a change. A pinned chunk is left alone.
pub fn capped_prefill(prefill: Prefill, architecture: &str, system: &str, compiler: &str) -> Option<(Prefill, String)> {
    let applies = |quirk: &&Quirk| {
        (quirk.architecture, quirk.system) == (architecture, system) && compiler.starts_with(quirk.compiler)
    };
    let &Quirk { most_auto_chunk: most, reason, .. } = QUIRKS.iter().find(applies)?;
    let warning = format!("on {architecture} under {system}, --prefill auto is capped at {most}: {reason}");
    matches!(prefill, Prefill::Auto { cap } if cap.is_none_or(|cap| cap > most))
        .then_some((Prefill::Auto { cap: Some(most) }, warning))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_auto_on_gfx1100_under_windows_is_capped() {
        let capped = |prefill: &str, architecture, system| {
            capped_prefill(prefill.parse().unwrap(), architecture, system, "hiprtc 6.4").map(|(to, _)| to.to_string())
        };
        assert_eq!(capped("auto", "gfx1100", "windows").as_deref(), Some("auto:6144"));
        assert_eq!(capped("auto:8192", "gfx1100", "windows").as_deref(), Some("auto:6144"));
        assert_eq!(capped("auto:4096", "gfx1100", "windows"), None);
        assert_eq!(capped("8192", "gfx1100", "windows"), None);
        assert_eq!(capped("auto", "gfx1030", "windows"), None);
        assert_eq!(capped("auto", "gfx1100", "linux"), None);
    }
}
