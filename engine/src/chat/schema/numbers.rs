//! Fits a schema's numbers to llguidance, which reads them as 64-bit floats and writes 64-bit integers.

use anyhow::{Result, ensure};
use serde_json::{Map, Number, Value};

/// Up to here, a float holds every whole number.
const EXACT: f64 = (1u64 << 53) as f64;
/// The largest float that is a 64-bit integer.
const WIDEST: f64 = (i64::MAX - 1023) as f64;
/// Stands for "above zero". The float next to zero has over 300 digits.
const TINY: f64 = 1e-30;
/// A grammar follows a number's remainder digit by digit, in 32 bits, and searches among the remainders.
const LARGEST_DIVISOR: u64 = 100_000;
const MOST_DIVISOR_DECIMALS: usize = 8;

/// Moves bounds inward, to the nearest that llguidance holds exactly.
pub fn narrow_bounds(keywords: &mut Map<String, Value>) -> Result<()> {
    let is_integer = keywords.get("type").is_some_and(|kind| kind == "integer");
    let is_inverted = |keywords: &Map<String, Value>| {
        let [least, most] = ["minimum", "maximum"].map(|keyword| keywords.get(keyword).and_then(Value::as_f64));
        least.zip(most).is_some_and(|(least, most)| least > most && least.abs() >= EXACT)
    };
    let was_inverted = is_inverted(keywords);
    let sides = [("minimum", "exclusiveMinimum", "maximum", 1.0), ("maximum", "exclusiveMaximum", "minimum", -1.0)];
    for (inclusive, exclusive, opposite, inward) in sides {
        // Times `inward`, every bound is a lower one.
        let mut least = None::<f64>;
        for keyword in [inclusive, exclusive] {
            let Some(Value::Number(bound)) = keywords.get(keyword) else { continue };
            let rounded = inward * bound.as_f64().unwrap_or_default();
            let moved = if rounded.abs() >= EXACT {
                let exact = bound.as_i128().map_or(rounded as i128, |whole| inward as i128 * whole);
                float_from(exact.saturating_add((keyword == exclusive).into()), is_integer)
            } else if keyword == inclusive {
                rounded
            } else if rounded >= 0.0 {
                // llguidance would admit the bound itself, where the other bound has the same whole part.
                if rounded == 0.0 { TINY } else { rounded.next_up() }
            } else {
                continue;
            };
            ensure!(moved <= WIDEST, "`{keyword}` of {bound} leaves no number within the range of 64-bit integers");
            least = Some(least.map_or(moved, |least| least.max(moved)));
            keywords.shift_remove(keyword);
        }
        let Some(least) = least else { continue };
        keywords.insert(inclusive.into(), (inward * least + 0.0).into());
        // llguidance cannot leave a range of 19 digits open.
        if least >= 1e18 {
            keywords.entry(opposite).or_insert((inward * WIDEST).into());
        }
    }
    ensure!(
        was_inverted || !is_inverted(keywords),
        "beyond 2^53, `minimum` and `maximum` must enclose a number that a 64-bit float holds exactly"
    );
    Ok(())
}

/// The first float at or above `least`. Unless `is_integer`, llguidance goes by the float's shortest digits.
fn float_from(least: i128, is_integer: bool) -> f64 {
    let is_below = |float: f64| {
        (float as i128) < least || !is_integer && float.to_string().parse().is_ok_and(|digits: i128| digits < least)
    };
    let mut float = (least as f64).max(-WIDEST);
    while float <= WIDEST && is_below(float) {
        float = float.next_up();
    }
    float
}

/// Writes whole numbers in a `const` or an `enum` as such, and refuses those that llguidance would round.
pub fn make_exact(value: &mut Value) -> Result<()> {
    match value {
        Value::Number(number) => {
            let float = number.as_f64().unwrap_or_default();
            let is_exact = float.abs() <= WIDEST && number.as_i128().is_none_or(|whole| whole == float as i128);
            ensure!(is_exact, "{number} is listed, but is not both a 64-bit integer and a 64-bit float");
            if float.fract() == 0.0 {
                *number = Number::from(float as i64);
            }
            Ok(())
        }
        Value::Array(items) => items.iter_mut().try_for_each(make_exact),
        Value::Object(members) => members.values_mut().try_for_each(make_exact),
        _ => Ok(()),
    }
}

/// `divisors` are the values of `multipleOf` that one number must fit.
pub fn check_divisors(divisors: &[f64], is_integer: bool) -> Result<()> {
    let Some(&divisor) = divisors.first() else { return Ok(()) };
    ensure!(divisors.iter().all(|&other| other == divisor), "a number has more than one `multipleOf`");
    let text = divisor.to_string();
    let decimals = text.split_once('.').map_or(0, |(_, decimals)| decimals.len());
    let is_short = text.replace('.', "").parse().is_ok_and(|digits: u64| (1..=LARGEST_DIVISOR).contains(&digits));
    ensure!(
        is_short && decimals <= MOST_DIVISOR_DECIMALS,
        "`multipleOf` may have {MOST_DIVISOR_DECIMALS} decimals, and without its point must be from 1 to {LARGEST_DIVISOR}"
    );
    ensure!(!is_integer || decimals == 0 || divisor.recip().fract() == 0.0, "an integer has a `multipleOf` of {text}");
    Ok(())
}
