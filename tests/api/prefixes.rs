//! A beginning that the examples of a batch share is computed once.

use candle_tune::data::Example;
use candle_tune::lora::{self, LoraConfig};
use candle_tune::nn::Pass;
use candle_tune::train::{TrainConfig, Trainer};
use candle_tune::{CausalLm, LoadOptions};

use crate::support::*;

/// Two prompts that begin alike, with a copy of an example and one that another begins with.
fn chats() -> Vec<Example> {
    let chat = |(prompt, reply): (u32, &[u32])| {
        let ids = Vec::from_iter((20..34).chain([prompt; 5]).chain(reply.iter().copied()));
        let labels = (0..ids.len()).map(|at| if at < 19 { -100 } else { ids[at].into() });
        let labels = Vec::from_iter(labels);
        Example::with_labels(ids, &labels).unwrap()
    };
    let replies: [(_, &[u32]); 5] = [
        (7, &[50, 51, 52]),
        (9, &[60]),
        (7, &[50, 51, 52]),
        (7, &[50, 51]),
        (9, &[61, 62, 63, 64]),
    ];
    replies.map(chat).into()
}

#[test]
fn every_family_has_the_gradients_of_its_examples_one_by_one() {
    for case in CASES {
        let (model, chats) = (adapted(case), chats());
        let (loss, found) = gradients(&model, &chats, &Pass::train(0, 0));
        let (mut sum, mut expected) = (0.0, Named::new());
        for (chat, tokens) in chats.chunks(1).zip([3.0, 1.0, 3.0, 2.0, 4.0]) {
            let (own, parts) = gradients(&model, chat, &Pass::train(0, 0));
            sum += own * tokens / 13.0;
            for (name, values) in parts {
                let all = expected.entry(name).or_insert(vec![0.0; values.len()]);
                all.iter_mut().zip(values).for_each(|(all, own)| *all += own * tokens / 13.0);
            }
        }
        assert_close(case, &[loss], &[sum], 1e-5);
        assert_all_close(&found, &expected, 1e-4);
    }
}

#[test]
fn under_dropout_each_example_keeps_its_own_masks() {
    for (case, own, adapters) in [("gpt2", 0.2, 0.0), ("llama", 0.2, 0.0), ("llama", 0.0, 0.2)] {
        let [whole, single] = [5, 1].map(|size| {
            let options = LoadOptions::new().model_dropout(own);
            let mut model = CausalLm::load(&checkpoint(case), options).unwrap();
            lora::inject(&mut model, &LoraConfig::new(2).dropout(adapters)).unwrap();
            let mut trainer = Trainer::new(TrainConfig::new().batch_size(size).steps(1));
            let step = trainer.step(&mut model, &chats()).unwrap();
            [step.loss as f32, step.grad_norm as f32]
        });
        assert_close(case, &whole, &single, 1e-5);
    }
}
