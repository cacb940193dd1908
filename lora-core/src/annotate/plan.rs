//! From what the files define and do, to what is inserted where.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use proc_macro2::Span;
use syn::spanned::Spanned;
use syn::{Attribute, Item, Meta};

use super::bare::OwnLayer;
use super::calls::Calls;
use super::fields::{Conversion, FieldId, Verdict};
use super::files::{SourceFile, dependency_name};
use super::index::{Function, Index, Namespace, Target, has_argument, start};
use super::insert::Insertions;
use super::leaves::{LeafKind, is_layer_name, last_word};
use super::uses::Uses;
use super::{Note, hazards};

const REPLACE: &str = "replace_layer_fields";
const CLOSURES: &str = "layers go into a closure or a `Sequential` here, where no adapter can reach them. To train \
                        them, keep them in a struct that implements `Module`; to add a trained LoRA file to them, build \
                        the model inside `lora_core::with_merged_adapters`";

/// Each file's new text, and what is left for a person.
pub(super) fn convert(files: &[SourceFile]) -> (Vec<String>, Vec<Note>) {
    let index = Index::of(files);
    let mut conversion = Conversion::of(&index);
    let uses = settle(&index, &mut conversion);
    let manifests: BTreeSet<_> = files.iter().filter_map(|file| file.manifest.as_ref()).collect();
    let roots: BTreeMap<_, _> = manifests.into_iter().map(|manifest| (manifest, dependency_name(manifest))).collect();
    let root = |file: &SourceFile| {
        file.manifest.as_ref().and_then(|it| roots[it].clone()).unwrap_or_else(|| "lora_core".to_owned())
    };

    let mut plan = Plan {
        index: &index,
        conversion: &conversion,
        calls: index.functions.iter().map(|function| Calls::of(&index, function)).collect(),
        uses,
        roots: files.iter().map(root).collect(),
        with_models: conversion.holders.iter().map(|&own| index.modules[index.types[own].module].file).collect(),
        insertions: files.iter().map(Insertions::new).collect(),
        importers: BTreeSet::new(),
    };
    plan.types();
    plan.lenders_and_conflicts();
    let of_closures = plan.hazards();
    plan.code(&of_closures);
    plan.imports();

    let (texts, notes): (Vec<_>, Vec<_>) = plan.insertions.into_iter().map(Insertions::finish).unzip();
    let annotated = files.iter().zip(&texts).filter(|(_, text)| text.contains(REPLACE));
    let lacking = annotated.filter_map(|(file, _)| file.manifest.as_ref()).filter(|manifest| roots[manifest].is_none());
    let message =
        "this package does not depend on lora-core yet; run `cargo add lora-core` with its `--path` or `--git`";
    let of_manifests = lacking.map(|manifest| Note { path: manifest.clone(), line: 1, message: message.to_owned() });
    let notes = notes.into_iter().flatten().chain(of_manifests).collect();
    (texts, notes)
}

/// Leaves out each field whose layer is needed as candle has it. That can affect others, so it goes on until none is new.
fn settle(index: &Index<'_>, conversion: &mut Conversion<'_>) -> Vec<Uses> {
    let mut lenders = HashMap::new();
    loop {
        let uses: Vec<_> =
            index.functions.iter().map(|function| Uses::of(index, conversion, &lenders, function)).collect();
        let before = (conversion.left_alone.len(), lenders.len());
        let conflicts = uses.iter().flat_map(|uses| &uses.conflicts).map(|conflict| conflict.0);
        // What is annotated by hand compiles as it is.
        let is_open = |field: &FieldId| {
            replace_attribute(index.types[field.0].attrs).is_none() || conversion.has_option(*field, "skip")
        };
        conversion.left_alone.extend(conflicts.filter(is_open).collect::<Vec<_>>());
        lenders.extend(uses.iter().enumerate().filter_map(|(function, uses)| Some((function, uses.lends?.0))));
        if before == (conversion.left_alone.len(), lenders.len()) {
            return uses;
        }
        conversion.find_holders();
    }
}

struct Plan<'a> {
    index: &'a Index<'a>,
    conversion: &'a Conversion<'a>,
    /// For each function.
    calls: Vec<Calls>,
    uses: Vec<Uses>,
    /// For each file, the name under which it knows this crate.
    roots: Vec<String>,
    insertions: Vec<Insertions<'a>>,
    /// The files that define a type with layers.
    with_models: HashSet<usize>,
    /// The modules that get an attribute.
    importers: BTreeSet<usize>,
}

impl<'a> Plan<'a> {
    fn file_of(&self, module: usize) -> usize {
        self.index.modules[module].file
    }

    fn edit(&mut self, module: usize) -> &mut Insertions<'a> {
        &mut self.insertions[self.index.modules[module].file]
    }

    fn types(&mut self) {
        let (index, conversion, walked) = (self.index, self.conversion, self.conversion.walked());
        for (own, definition) in index.types.iter().enumerate() {
            if walked.contains(&own) && index.trait_impl(own, "LoraModel").is_none() {
                if conversion.holders.contains(&own) {
                    self.add_attribute(definition.module, definition.attrs, definition.start, &BTreeSet::new());
                }
                if !has_argument(definition.attrs, "derive", "LoraModel") {
                    self.importers.insert(definition.module);
                    self.edit(definition.module).above(definition.start, "#[derive(LoraModel)]");
                }
                conversion.fields_of(own).for_each(|field| self.add_options(field));
            }
            // A type that is not converted is worth a word only if it is a module itself.
            if walked.contains(&own) || index.method(own, "forward").or(index.method(own, "forward_t")).is_some() {
                conversion.fields_of(own).for_each(|field| self.note_skipped(field));
            }
            self.lend_weight(own);
        }
    }

    fn add_options(&mut self, field: FieldId) {
        let option = match self.conversion.verdict(field) {
            _ if ["skip", "layer", "nested"].iter().any(|option| self.conversion.has_option(field, option)) => return,
            Verdict::Skip(_)
                if self.conversion.has_option(field, "rename") || self.conversion.has_option(field, "flatten") =>
            {
                return;
            }
            Verdict::Skip(_) => Some("skip"),
            Verdict::Nested => Some("nested"),
            Verdict::Replace { by_option: true } => Some("layer"),
            _ => None,
        };
        let options: Vec<_> = option.into_iter().chain(self.needs_flatten(field).then_some("flatten")).collect();
        if !options.is_empty() {
            let (module, start) = (self.index.types[field.0].module, self.start_of(field));
            self.edit(module).above(start, &format!("#[lora({})]", options.join(", ")));
        }
    }

    /// Whether the field is all that a wrapper holds, and is loaded under the wrapper's own name.
    fn needs_flatten(&self, field: FieldId) -> bool {
        let (index, conversion, definition) = (self.index, self.conversion, &self.index.types[field.0]);
        let name = conversion.field(field).ident.as_ref();
        let is_wrapper = is_layer_name(&definition.name) || name.is_none_or(|name| name == "inner");
        // One that is derived already has paths that saved adapters may use.
        if !is_wrapper
            || !matches!(definition.item, Item::Struct(_))
            || has_argument(definition.attrs, "derive", "LoraModel")
        {
            return false;
        }
        let mut builders = (0..index.functions.len()).filter(|&function| {
            let of_module = index.functions[function].module == definition.module;
            index.owner(&index.functions[function]) == Some(field.0)
                || (of_module && self.uses[function].built.contains(&definition.name))
        });
        conversion.fields_of(field.0).filter(|&other| conversion.holds_layers(other)).eq([field])
            && !builders
                .any(|function| self.calls[function].has_method("pp") || self.calls[function].has_method("push_prefix"))
    }

    fn start_of(&self, field: FieldId) -> Span {
        let field = self.conversion.field(field);
        start(&field.vis, field.ident.as_ref().map_or_else(|| field.ty.span(), syn::Ident::span))
    }

    fn name_of(&self, field: FieldId) -> String {
        let (definition, name) = (&self.index.types[field.0], &self.conversion.field(field).ident);
        let variant = definition.variants[field.1].of_enum.map(|it| format!("::{}", it.ident)).unwrap_or_default();
        format!(
            "`{}{variant}.{}`",
            definition.name,
            name.as_ref().map_or_else(|| field.2.to_string(), ToString::to_string)
        )
    }

    fn note_skipped(&mut self, field: FieldId) {
        if let Verdict::Skip(Some(advice)) = self.conversion.verdict(field) {
            let (start, message) = (self.start_of(field), format!("{} is left out: it {advice}", self.name_of(field)));
            self.edit(self.index.types[field.0].module).note(start, message);
        }
    }

    /// Makes a linear layer over a bare tensor one that `Adapted` can wrap, if a field is to hold it so.
    fn lend_weight(&mut self, own: usize) {
        let (conversion, definition) = (self.conversion, &self.index.types[own]);
        let Some(OwnLayer::Bare(linear)) = &conversion.own_layers[own] else { return };
        let mut fields =
            conversion.leaves.iter().filter(|(_, leaves)| leaves.iter().any(|leaf| leaf.kind == LeafKind::Own(own)));
        if fields.any(|(&field, _)| conversion.is_replaced(field)) {
            let root = self.roots[self.file_of(definition.module)].clone();
            let insertions = self.edit(definition.module);
            if linear.lacks_debug {
                insertions.above(definition.start, "#[derive(Debug)]");
            }
            insertions.below(definition.item.span(), &linear.impls(insertions.file, &definition.name, &root));
        }
    }

    fn lenders_and_conflicts(&mut self) {
        for (number, function) in self.index.functions.iter().enumerate() {
            if let Some((_, span)) = self.uses[number].lends.filter(|&(field, _)| self.conversion.is_replaced(field)) {
                self.importers.insert(function.module);
                let insertions = self.edit(function.module);
                let range = insertions.file.range(span);
                insertions.at(range.start, "Adapted<");
                insertions.at(range.end, ">");
            }
            for (field, span, problem) in std::mem::take(&mut self.uses[number].conflicts) {
                if self.conversion.left_alone.contains(&field) {
                    let message = format!(
                        "{} is left out: {problem}, remove any `skip`, and annotate again",
                        self.name_of(field)
                    );
                    self.edit(function.module).note(span, message);
                }
            }
        }
    }

    /// Notes what no attribute mends. Returns the files whose models are all closures.
    fn hazards(&mut self) -> HashSet<usize> {
        let mut of_closures = HashSet::new();
        for (number, function) in self.index.functions.iter().enumerate() {
            let file = self.file_of(function.module);
            let closure = hazards::closure_of_layers(function, &self.calls[number]);
            let mut found = Vec::new();
            if self.with_models.contains(&file) {
                found = hazards::of_function(function, &self.calls[number]);
                found.extend(closure.map(|span| (span, CLOSURES.to_owned())));
            } else if let Some(span) = closure {
                let outcome = if of_closures.insert(file) { "this file stays as it was: " } else { "" };
                found.push((span, format!("{outcome}{CLOSURES}")));
            }
            for (_, message) in found.iter_mut().filter(|(_, message)| message.ends_with(CLOSURES)) {
                *message += &hazards::layers_in(function);
            }
            found.into_iter().for_each(|(span, message)| self.insertions[file].note(span, message));
        }
        of_closures
    }

    fn code(&mut self, of_closures: &HashSet<usize>) {
        let index = self.index;
        let needs_it = |this: &Self, number: usize| {
            let function: &Function<'_> = &index.functions[number];
            let has_faulty_ops =
                this.calls[number].need_the_attribute() && !of_closures.contains(&this.file_of(function.module));
            function.signature.constness.is_none() && (has_faulty_ops || !this.uses[number].built.is_empty())
        };
        for block in &index.impls {
            let is_annotated = |&&it: &&usize| replace_attribute(index.functions[it].attrs).is_some();
            let open: Vec<usize> = block.functions.iter().filter(|it| !is_annotated(it)).copied().collect();
            if open.iter().any(|&function| needs_it(self, function)) {
                let own =
                    if let syn::Type::Path(own) = &*block.block.self_ty { last_word(&own.path) } else { String::new() };
                let built = open.iter().flat_map(|&function| &self.uses[function].built);
                let named = built.filter(|name| *name != "Self" && **name != own).cloned().collect();
                let start = block.block.unsafety.map_or(block.block.impl_token.span, |token| token.span);
                self.add_attribute(block.module, &block.block.attrs, start, &named);
            }
        }
        for (number, function) in index.functions.iter().enumerate() {
            if function.within.is_none() && needs_it(self, number) {
                let named = self.uses[number].built.clone();
                self.add_attribute(function.module, function.attrs, function.start, &named);
            }
        }
    }

    /// Adds `#[replace_layer_fields(named)]` above all other attributes but docs, or the names that the present one lacks.
    fn add_attribute(&mut self, module: usize, attrs: &[Attribute], start: Span, named: &BTreeSet<String>) {
        let missing: Vec<&str> =
            named.iter().filter(|name| !has_argument(attrs, REPLACE, name)).map(String::as_str).collect();
        let list = if missing.is_empty() { String::new() } else { format!("({})", missing.join(", ")) };
        let insertions = &mut self.insertions[self.index.modules[module].file];
        match replace_attribute(attrs).map(|attr| &attr.meta) {
            Some(Meta::List(present)) if !missing.is_empty() => {
                let inside = insertions.file.range(present.delimiter.span().open()).end;
                insertions.at(inside, format!("{}, ", missing.join(", ")));
            }
            Some(present) => insertions.at(insertions.file.range(present.path().span()).end, list),
            None => {
                let is_outer = |attr: &&Attribute| matches!(attr.style, syn::AttrStyle::Outer);
                let first = attrs.iter().filter(is_outer).find(|attr| !attr.path().is_ident("doc"));
                insertions.above(first.map_or(start, |attr| attr.pound_token.span), &format!("#[{REPLACE}{list}]"));
                self.importers.insert(module);
            }
        }
    }

    fn imports(&mut self) {
        for module in self.importers.clone() {
            if self.sees_prelude(module) {
                continue;
            }
            let import = format!("use {}::prelude::*;", self.roots[self.file_of(module)]);
            let items = self.index.modules[module].items;
            let is_header = |item: &&Item| {
                matches!(item, Item::Use(_) | Item::ExternCrate(_) | Item::Mod(syn::ItemMod { content: None, .. }))
            };
            let last_import = items.iter().take_while(is_header).filter(|item| matches!(item, Item::Use(_))).last();
            let insertions = self.edit(module);
            match (last_import, items.first()) {
                (Some(last), _) => insertions.below(last.span(), &[import]),
                (None, Some(first)) => insertions.first_above(first.span(), &import),
                (None, None) => {}
            }
        }
    }

    /// Whether the module imports the prelude already, itself or through a glob of a module around it.
    fn sees_prelude(&self, module: usize) -> bool {
        let (scope, root) = (&self.index.modules[module], &self.roots[self.file_of(module)]);
        let gives_it = |glob: &Vec<String>| match self.index.resolve_names(module, glob, Namespace::Types) {
            Target::Module(outer) if outer != module && scope.path.starts_with(&self.index.modules[outer].path) => {
                self.importers.contains(&outer) || self.sees_prelude(outer)
            }
            _ => glob.first() == Some(root) && glob.last().is_some_and(|last| last == "prelude"),
        };
        scope.globs.iter().any(gives_it)
    }
}

fn replace_attribute(attrs: &[Attribute]) -> Option<&Attribute> {
    attrs.iter().find(|attr| last_word(attr.path()) == REPLACE)
}
