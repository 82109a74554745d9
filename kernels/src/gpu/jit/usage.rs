//! What each kernel takes of an SM, read from its compiler's log.

/// Of one thread, but for the shared memory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub kernel: String,
    pub registers: usize,
    /// What did not fit in registers, and went to memory.
    pub spilled_bytes: usize,
    /// A block's fixed arrays. Its launch may ask for more.
    pub shared_bytes: usize,
}

/// Takes ptxas's `-v` and clang's `kernel-resource-usage` remarks.
pub fn read(log: &str) -> Vec<Usage> {
    let mut kernels: Vec<Usage> = Vec::new();
    for line in log.lines() {
        let word_after = |label| line.split_once(label)?.1.split([' ', '\'']).next();
        let after = |label| word_after(label)?.parse::<usize>().ok();
        let before = |label| line.split_once(label)?.0.rsplit(' ').next()?.parse::<usize>().ok();
        if let Some(kernel) = word_after("Compiling entry function '").or(word_after("Function Name: ")) {
            kernels.push(Usage { kernel: kernel.into(), ..Usage::default() });
        }
        let Some(usage) = kernels.last_mut() else { continue };
        usage.registers += before(" registers").or(after(" VGPRs: ")).unwrap_or(0);
        usage.spilled_bytes += before(" bytes spill stores").or(after("ScratchSize [bytes/lane]: ")).unwrap_or(0);
        usage.shared_bytes += before(" bytes smem").or(after("LDS Size [bytes/block]: ")).unwrap_or(0);
    }
    kernels
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_compilers_logs_give_the_same_figures() {
        let ptxas = "ptxas info    : 0 bytes gmem\nptxas info    : Compiling entry function 'gemv' for 'sm_86'\n\
                     ptxas         .     16 bytes stack frame, 12 bytes spill stores, 8 bytes spill loads\n\
                     ptxas info    : Used 64 registers, used 1 barriers, 512 bytes smem";
        let clang = [
            "Function Name: gemv",
            "    SGPRs: 9",
            "    VGPRs: 64",
            "    SGPRs Spill: 1",
            "    ScratchSize [bytes/lane]: 12",
        ]
        .iter()
        .chain(&["    LDS Size [bytes/block]: 512"])
        .map(|remark| format!("gemv.cu:4:1: remark: {remark} [-Rpass-analysis=kernel-resource-usage]\n"));
        let expected = [Usage { kernel: "gemv".into(), registers: 64, spilled_bytes: 12, shared_bytes: 512 }];
        assert_eq!(read(ptxas), expected);
        assert_eq!(read(&clang.collect::<String>()), expected);
    }
}
