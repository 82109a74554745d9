//! Seeded experiments with known truth, through the real analysis. Boots differ by 5% and requests by 1%.
//!
//! `cargo test -p strata-bench --lib simulations -- --nocapture` prints the rates.

use super::made_up::{MadeUp, abba, gaussian};
use super::run::Run;
use super::verdict::Verdict;
use super::{is_decided, speed};
use crate::record::{Control, Metric};

const TRIALS: usize = 2000;

#[derive(Clone, Debug)]
struct World {
    order: String,
    cells: &'static [&'static str],
    /// The true ratio of every arm over the first, in every cell but the control.
    ratio: f64,
    drift_per_boot: f64,
    /// Between the cells of one boot.
    correlation: f64,
    request_noise: f64,
    control: bool,
    looks: Vec<usize>,
}

fn world(boots: usize, ratio: f64) -> World {
    let (order, looks) = (abba(boots), Vec::new());
    World {
        order,
        cells: &["4K"],
        ratio,
        drift_per_boot: 0.0,
        correlation: 0.0,
        request_noise: 0.01,
        control: false,
        looks,
    }
}

#[derive(Debug, Default)]
struct Rates {
    /// Experiments in which any row is called faster or slower.
    alarms: f64,
    /// How often the first row's interval holds the true ratio.
    coverage: f64,
    half_width: f64,
    boots: f64,
}

fn experiment(world: &World, random: &mut fastrand::Rng) -> MadeUp {
    let mut made = MadeUp::new(&world.order, world.cells);
    made.plan().looks = world.looks.clone();
    made.plan().control = world.control.then(|| Control::Cell { cell: world.cells[1].into() });
    for (number, slot) in made.plan().schedule.clone().into_iter().enumerate() {
        let shared = gaussian(random) * world.correlation.sqrt();
        made.boot(number, |cell| {
            let boot = 0.05 * (shared + gaussian(random) * (1.0 - world.correlation).sqrt());
            let effect = if slot.arm == 0 || (world.control && cell == 1) { 1.0 } else { world.ratio };
            1000.0
                * effect
                * (boot + world.request_noise * gaussian(random) + world.drift_per_boot * number as f64).exp()
        });
        if world.looks.contains(&(number + 1)) && is_decided(&made.records) {
            break;
        }
    }
    made
}

fn simulate(world: &World) -> Rates {
    let mut random = fastrand::Rng::with_seed(5);
    let (mut rates, share) = (Rates::default(), 1.0 / TRIALS as f64);
    for _ in 0..TRIALS {
        let made = experiment(world, &mut random);
        let run = Run::new(&made.records);
        let rows = speed::compare(&run, Metric::PromptTps, 0);
        let mut targets = rows.iter().filter(|row| !row.is_control);
        rates.alarms +=
            share * f64::from(targets.any(|row| matches!(row.deciding().verdict, Verdict::Faster | Verdict::Slower)));
        let (low, high) = rows[0].deciding().interval.unwrap();
        rates.coverage += share * f64::from((low..=high).contains(&world.ratio));
        rates.half_width += share * (high / low).ln() / 2.0;
        rates.boots += share * run.boots.len() as f64;
    }
    println!("{world:?}\n    {rates:.3?}");
    rates
}

/// Three standard errors of a simulated rate.
fn sampling_error(rate: f64) -> f64 {
    3.0 * (rate * (1.0 - rate) / TRIALS as f64).sqrt()
}

fn assert_honest(world: World) -> Rates {
    let rates = simulate(&world);
    assert!(world.ratio != 1.0 || rates.alarms <= 0.05 + sampling_error(0.05), "{world:?}: {rates:?}");
    assert!(rates.coverage >= 0.95 - sampling_error(0.05), "{world:?}: {rates:?}");
    rates
}

#[test]
fn equal_arms_raise_few_alarms() {
    // The expected half-widths: t * 5.1% * sqrt(4 / boots) * the mean of a sample deviation over the true one.
    for (boots, half_width) in [(4, 0.1944), (8, 0.0882), (12, 0.0648)] {
        let rates = assert_honest(world(boots, 1.0));
        assert!((rates.half_width / half_width - 1.0).abs() < 0.04, "{rates:?}");
    }
}

#[test]
fn drift_raises_no_more_in_either_order() {
    for order in [abba(6), abba(8), "ABABAB".into()] {
        assert_honest(World { order, drift_per_boot: -0.02, ..world(0, 1.0) });
    }
}

#[test]
fn many_rows_raise_no_more() {
    assert_honest(World { order: "ABCCBA".into(), cells: &["4K", "8K", "16K"], ..world(0, 1.0) });
}

#[test]
fn power_is_what_the_noise_allows() {
    for (boots, ratio, power) in [(8, 1.03, 0.10), (8, 1.10, 0.58), (12, 1.03, 0.14), (12, 1.10, 0.84)] {
        let rates = assert_honest(world(boots, ratio));
        assert!((rates.alarms - power).abs() <= sampling_error(power) + 0.005, "{rates:?}");
    }
}

#[test]
fn a_control_helps_only_if_it_correlates() {
    for (correlation, half_width) in [(0.0, 0.092), (0.5, 0.065), (0.9, 0.029), (0.98, 0.013)] {
        let control = World { cells: &["4K", "8K"], control: true, request_noise: 0.0, correlation, ..world(12, 1.0) };
        let rates = assert_honest(World { drift_per_boot: 0.01, ..control });
        assert!((rates.half_width / half_width - 1.0).abs() < 0.06, "{rates:?}");
    }
}

#[test]
fn looking_early_raises_no_more_and_saves_boots() {
    let looking = |ratio| World { looks: vec![8, 16, 24], ..world(24, ratio) };
    assert_honest(looking(1.0));
    let rates = assert_honest(looking(1.10));
    assert!(rates.alarms > 0.95 && rates.boots < 19.0, "{rates:?}");
}
