//! Kullback-Leibler divergences, in f64 and in nats.

/// A token that one side rules out would make the KL infinite, which JSON cannot hold: it counts as this unlikely.
const LEAST_LOG_PROBABILITY: f64 = -100.0;

/// `KL(p || q)` of two rows of log-probabilities, each normalised again in f64. `None` if either holds a NaN.
pub fn whole(p: &[f32], q: &[f32]) -> Option<f64> {
    let (p_total, q_total) = (log_total(p)?, log_total(q)?);
    let term = |(&p, &q): (&f32, &f32)| {
        let log = |value: f32, total: f64| (f64::from(value) - total).max(LEAST_LOG_PROBABILITY);
        log(p, p_total).exp() * (log(p, p_total) - log(q, q_total))
    };
    Some(p.iter().zip(q).map(term).sum::<f64>().max(0.0))
}

/// Whether a row holds odds at all. It may rule out some tokens, but not every one.
pub fn is_finite(row: &[f32]) -> bool {
    row.iter().all(|&value| value < f32::INFINITY) && row.iter().any(|value| value.is_finite())
}

fn log_total(row: &[f32]) -> Option<f64> {
    let largest = f64::from(row[most_likely(row)?]);
    let total = largest + row.iter().map(|&value| (f64::from(value) - largest).exp()).sum::<f64>().ln();
    total.is_finite().then_some(total)
}

pub fn most_likely(row: &[f32]) -> Option<usize> {
    (0..row.len()).min_by(|&a, &b| row[b].total_cmp(&row[a]))
}

pub struct LowerBound {
    pub kl: f64,
    pub shared_tokens: u32,
    /// `p`'s probability on the shared tokens.
    pub mass: f64,
}

/// The KL over the tokens that both lists hold, and one bucket for the rest. Merging tokens can only lower a KL.
pub fn top(p: &[(String, f64)], q: &[(String, f64)]) -> Option<LowerBound> {
    // Parts of characters can share a spelling, and cannot be matched.
    let only = |list: &[(String, f64)], token: &str| {
        let mut matches = list.iter().filter(|(other, _)| other == token);
        matches.next().filter(|_| matches.next().is_none()).map(|(_, log)| log.max(LEAST_LOG_PROBABILITY))
    };
    let shared: Vec<(f64, f64)> = p.iter().filter_map(|(token, _)| only(p, token).zip(only(q, token))).collect();
    let (p_mass, q_mass) = shared.iter().fold((0.0, 0.0), |sums, (p, q)| (sums.0 + p.exp(), sums.1 + q.exp()));
    // Servers round to f32, so a smaller remainder is noise.
    let rest = |mass: f64| (1.0 - mass).max(1e-7).ln();
    let terms = shared.iter().copied().chain([(rest(p_mass), rest(q_mass))]);
    let kl = terms.map(|(p, q)| p.exp() * (p - q)).sum::<f64>().max(0.0);
    (!shared.is_empty()).then_some(LowerBound { kl, shared_tokens: shared.len() as u32, mass: p_mass.min(1.0) })
}

#[cfg(test)]
mod tests {
    use super::*;

    const P: [f32; 4] = [0.5, 0.25, 0.125, 0.125];
    const Q: [f32; 4] = [0.25, 0.5, 0.2, 0.05];

    #[test]
    fn the_whole_divergence_has_its_known_value() {
        let known = 0.25 * 2f64.ln() + 0.125 * (0.625f64.ln() + 2.5f64.ln());
        assert!((whole(&P.map(f32::ln), &Q.map(f32::ln)).unwrap() - known).abs() < 1e-6);
        assert_eq!(whole(&P.map(f32::ln), &P.map(f32::ln)), Some(0.0));
        assert_eq!(whole(&P, &[0.0, f32::NAN, 0.0, 0.0]), None);
        assert!(whole(&[0.0, 0.0], &[0.0, f32::NEG_INFINITY]).unwrap() > 40.0);
    }

    #[test]
    fn a_top_list_gives_a_lower_bound_with_its_mass() {
        let list = |row: [f32; 4]| vec![("a".into(), f64::from(row[0]).ln()), ("b".into(), f64::from(row[1]).ln())];
        let bound = top(&list(P), &list(Q)).unwrap();
        assert!((bound.kl - 0.25 * 2f64.ln()).abs() < 1e-9 && (bound.mass - 0.75).abs() < 1e-9);
        assert!(top(&list(P), &[("c".into(), -1.0)]).is_none());
    }
}
