//! Snapshots of each macro's expansion. `SNAPSHOTS=overwrite` rewrites them.

use std::path::Path;

use proc_macro2::TokenStream;
use quote::quote;

use crate::declaration::Kind;
use crate::{capture, model, replace, shapes};

#[track_caller]
fn assert_snapshot(name: &str, expanded: TokenStream) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("snapshots").join(name).with_extension("rs");
    let actual = prettyplease::unparse(&syn::parse2(expanded).unwrap());
    if std::env::var_os("SNAPSHOTS").is_some_and(|value| value == "overwrite") {
        std::fs::write(&path, &actual).unwrap();
    }
    let expected = std::fs::read_to_string(&path).unwrap().replace("\r\n", "\n");
    assert!(actual == expected, "{} differs from:\n{actual}", path.display());
}

#[test]
fn snapshot_of_replace_on_a_struct() {
    let item = quote! {
        #[derive(Debug, LoraModel)]
        pub struct Block {
            /// Kept.
            pub norm: nn::RmsNorm,
            #[lora(rename = "up_proj")]
            up: Linear,
            #[cfg(feature = "experts")]
            experts: Vec<Option<Arc<Conv1d>>>,
            width: usize,
        }
    };
    assert_snapshot("replace_struct", replace::expand(quote!(), item));
}

#[test]
fn snapshot_of_replace_on_an_impl() {
    let item = quote! {
        impl Block {
            fn new(up: Linear, head: Linear) -> Self {
                Self { up, head: Head(head) }
            }

            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                candle_nn::ops::softmax_last_dim(&rope(x, &self.cos, &self.sin)?)?.max_pool2d(2)
            }
        }
    };
    assert_snapshot("replace_impl", replace::expand(quote!(Head), item));
}

#[test]
fn snapshot_of_the_derive() {
    let on_struct = model::expand(quote! {
        struct Block<T> {
            #[lora(rename = "mlp.up")]
            up: Adapted<Linear>,
            #[lora(flatten)]
            inner: Vec<T>,
            #[lora(skip)]
            span: Span,
        }
    });
    let on_enum = model::expand(quote! {
        #[lora(crate = lora)]
        enum Mlp { Identity, Dense(Dense), Experts { gate: Gate } }
    });
    assert_snapshot("derive", quote!(#on_struct #on_enum));
}

#[test]
fn snapshot_of_capture() {
    let on_function = capture::expand(
        quote!(),
        quote! {
            /// Builds it.
            pub fn build(width: usize, name: &str) -> Net { Net::named(width, name) }
        },
    );
    let on_impl = capture::expand(
        quote!(),
        quote! {
            impl Net {
                #[capture]
                fn load(vb: VarBuilder) -> Result<Self> { Self::from_builder(vb) }
            }
        },
    );
    assert_snapshot("capture", quote!(#on_function #on_impl));
}

#[test]
fn snapshot_of_architecture() {
    let arguments = quote!(id = "qwen2", before = ["llama"]);
    assert_snapshot("architecture", Kind::Architecture.expand(arguments, quote!(impl Architecture for Qwen2 {})));
}

#[test]
fn snapshots_of_task_and_objective() {
    let arguments = quote!(id = "qa", before = ["embed"]);
    assert_snapshot("task", Kind::Task.expand(arguments, quote!(impl TrainingTask for Qa {})));
    assert_snapshot(
        "objective",
        Kind::Objective.expand(quote!(id = "simpo"), quote!(impl TrainingObjective for Simpo {})),
    );
}

#[test]
fn snapshot_of_shapes() {
    let arguments = quote!(ids = [batch, _, 3], masks[0] = [batch, self.width], beams = batch);
    let item = quote!(
        fn loss(&self, ids: &Tensor, masks: &[Tensor], beams: usize) -> Result<Tensor> {
            self.run(ids, masks, beams)
        }
    );
    assert_snapshot("shapes", shapes::expand(arguments, item));
}

/// Each sample is also tried with each of its tokens left out, which gives many kinds of nearly valid input.
#[test]
fn no_input_makes_a_macro_panic_or_vanish() {
    let arguments = ["", "A, b::C, crate = d", r#"id = "a", before = ["b"]"#, r#"x.0["k"] = [a, _, {N}], r#in = -1"#];
    let items = [
        "#[lora(bound = \"\")] pub struct S<'a, T: ?Sized = u8>(#[lora(layer)] Vec<(T, <T as U>::Linear)>, m!(), T);",
        "enum E<T> where T: Sized { #[lora(rename = \"a\")] A { r#in: for<'a> fn(&'a T) -> T }, B(Box<[Linear]>) = 1 }",
        "union U { a: Linear }",
        "fn _1<'a>(x: &'a [&'a str], r#in: impl Fn(&u8) -> u8 + 'a, (a, _): (u8, !)) -> Result<impl Sized> { rope }",
        "impl<'a, T> A for (T, &'a T) { fn f(self) { vec![Self { 0: <A>::rope(1, 2, 3) }; 2].map(::A::B); } m!(); }",
        "impl<T> A<T> { #[capture] fn __(x: &Self, r#in: VarBuilder<>) { (a + b).scatter(A::<T>::B(1), A {}, ..) } }",
    ];
    for item in items.into_iter().flat_map(|item| without_each_token(item.parse().unwrap())) {
        assert!(!model::expand(item.clone()).is_empty(), "{item}");
        for arguments in arguments.map(|arguments| arguments.parse::<TokenStream>().unwrap()) {
            expand_all(&arguments, &item);
        }
    }
    for arguments in arguments.into_iter().flat_map(|arguments| without_each_token(arguments.parse().unwrap())) {
        expand_all(&arguments, &items[3].parse().unwrap());
    }
}

fn expand_all(arguments: &TokenStream, item: &TokenStream) {
    for expand in [replace::expand, capture::expand, shapes::expand] {
        assert!(!expand(arguments.clone(), item.clone()).is_empty(), "#[..({arguments})] {item}");
    }
    for kind in [Kind::Architecture, Kind::Task, Kind::Objective] {
        assert!(!kind.expand(arguments.clone(), item.clone()).is_empty(), "#[..({arguments})] {item}");
    }
}

/// `tokens` whole, and once without each token at any depth.
fn without_each_token(tokens: TokenStream) -> Vec<TokenStream> {
    use proc_macro2::{Group, TokenTree};
    let trees: Vec<_> = tokens.clone().into_iter().collect();
    let mut variants = vec![tokens];
    for (index, tree) in trees.iter().enumerate() {
        let (before, after) = (&trees[..index], &trees[index + 1..]);
        variants.push(quote!(#(#before)* #(#after)*));
        if let TokenTree::Group(group) = tree {
            for inner in without_each_token(group.stream()).into_iter().skip(1) {
                let group = Group::new(group.delimiter(), inner);
                variants.push(quote!(#(#before)* #group #(#after)*));
            }
        }
    }
    variants
}
