//! How many experts the link can bring in the time before a layer's router. Pure.

/// Of an expert, for a step whose transfers ended in time and for one whose did not. So about one step in ten is late.
const GAIN: f32 = 1.0 / 32.0;
const LOSS: f32 = 9.0 * GAIN;

/// Grows until transfers are late, so it suits any link, card and layer without a clock.
#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    experts: f32,
    is_used_up: bool,
}

impl Allowance {
    pub fn new() -> Allowance {
        Allowance { experts: 1.5, is_used_up: false }
    }

    pub fn experts(&self) -> usize {
        self.experts as usize
    }

    pub fn spend(&mut self, experts: usize) {
        self.is_used_up = experts == self.experts();
    }

    /// Once the router has run.
    pub fn settle(&mut self, late: bool) {
        let gain = if std::mem::take(&mut self.is_used_up) { GAIN } else { 0.0 };
        self.experts = (self.experts + if late { -LOSS } else { gain }).max(0.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_what_fits_and_is_seldom_late() {
        let mut allowance = Allowance::new();
        for fitting in [5, 0, 2] {
            let spent = [(); 400].map(|()| {
                let experts = allowance.experts();
                allowance.spend(experts);
                allowance.settle(experts > fitting);
                experts
            });
            assert!(spent[200..].iter().all(|experts| (fitting..=fitting + 1).contains(experts)));
            assert_eq!(spent[200..].iter().filter(|&&experts| experts > fitting).count(), 20);
        }
    }

    #[test]
    fn it_does_not_grow_unused() {
        let mut allowance = Allowance::new();
        for _ in 0..1000 {
            allowance.spend(allowance.experts().min(2));
            allowance.settle(false);
        }
        assert_eq!(allowance.experts(), 3);
    }
}
