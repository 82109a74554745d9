use crate::backend::Limits;
use crate::conformance::example;
use crate::network::{Buffer, Network, Op};
use crate::quant::Format;

fn complaint(name: &str, spoil: impl FnOnce(&mut Network)) -> String {
    let (mut network, limits) = example(name);
    limits.validate(&network).unwrap();
    spoil(&mut network);
    limits.validate(&network).unwrap_err().to_string()
}

/// Spoils the first operation of a case's network, and expects these words.
macro_rules! refused {
    ($case:literal, $kind:ident, |$op:ident| $change:expr, $words:literal) => {
        let text = complaint($case, |network| {
            let Op::$kind($op) = &mut network.body[0] else { panic!("{} begins otherwise", $case) };
            $change;
        });
        assert!(text.contains($words), "{text}");
    };
}

#[test]
fn complaints_name_the_operation_and_the_shapes() {
    refused!("embed/Q8_0", Embed, |op| op.table.format = Format::Q4_K, "rows of 96 Q4_K values, not a multiple of 256");
    refused!("embed/Q8_0", Embed, |op| op.table.rows = usize::MAX, "the table has 3264 bytes");
    refused!("embed/Q8_0", Embed, |op| op.output = Buffer(99), "buffer 99 is used");
    refused!("embed/packed/Q8_0", Unpack, |op| op.format = Format::Q4_0, "44 values in the packed input are not [24]");
    refused!(
        "feed_forward/Q8_0",
        FeedForward,
        |op| op.weights.down = op.weights.up.slice_rows(0..96),
        "operation 0 of the body (a feed-forward block): down is [96, 96], not [96, 160]"
    );
    refused!("project/mixed_formats", Project, |op| op.matmuls[1].1 = op.matmuls[0].1, "has two roles");
    refused!("experts/Q8_0/plain", Experts, |op| op.chosen = 8, "chooses 8 of 7 experts");
    refused!("experts/Q8_0/plain", Experts, |op| op.routed.up.stride += 2, "the experts' up has 114240 bytes");
    refused!("attention/width64/f16", Attention, |op| op.kv_heads = 0, "4 query heads cannot share 0 KV heads");
    refused!("attention/width64/f16", Attention, |op| op.gated = true, "256 values in the query are not [4, 2, 64]");
    refused!("attention/width64/f16", Attention, |op| op.head_width = 80, "heads are 80 wide");
    refused!(
        "attention/sparse/small/f16",
        Attention,
        |op| op.indexer.as_mut().unwrap().block_tokens = 0,
        "blocks of 0"
    );
    refused!("mix/F16", HyperConnection, |op| op.count = 0, "384 values in the streams are not [0, 96]");
    refused!("delta_net/width32", DeltaNet, |op| op.decay = [0.5; 6].into(), "a decay is 0.5");
    refused!("ngram/chunks", Ngram, |op| op.convolution.taps = 3, "1536 values in the convolution are not [384, 3]");
}

#[test]
fn the_head_keeps_to_its_rules() {
    let spoilt = |spoil: fn(&mut Network)| complaint("model/granite/F16/turn", spoil);
    assert!(spoilt(|network| network.head = vec![network.body[1].clone()]).contains("does not write the logits"));
    assert!(spoilt(|network| network.head.push(network.body[2].clone())).contains("holds attention"));
    assert!(spoilt(|network| network.head.push(network.body[3].clone())).contains("which it has not written"));
    assert!(spoilt(|network| network.head.push(network.body[4].clone())).contains("changes the residual"));
    assert!(spoilt(|network| network.body.push(network.head[0].clone())).contains("the body uses the logits"));
}

#[test]
fn limits_of_zero_are_refused() {
    let (network, limits) = example("embed/F32");
    assert!(Limits { chunk: 0, ..limits }.validate(&network).unwrap_err().to_string().contains("the chunk is 0"));
}
