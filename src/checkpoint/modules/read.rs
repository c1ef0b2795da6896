//! Reads the modules from their files, and refuses what would give other vectors here.

use std::path::PathBuf;
use std::sync::Arc;

use serde::Deserialize;

use super::layers::*;
use crate::checkpoint::TensorFile;
use crate::checkpoint::hub_options::stays_inside;
use crate::engine::kernels::Matrix;
use crate::error::{ErrorKind, Result, ensure, error};
use crate::json::Json;

/// Where the file of this name is, if there is one.
type Finder<'a> = &'a dyn Fn(&str) -> Result<Option<PathBuf>>;

#[derive(Deserialize)]
struct Listed {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

struct Files<'a>(Finder<'a>, ErrorKind);

impl Modules {
    /// `None` if the files are not those of a model that embeds. Faults are errors of `kind`.
    pub fn read(find: Finder<'_>, kind: ErrorKind) -> Result<Option<Self>> {
        let Some(path) = find(LIST)? else { return Ok(None) };
        let (files, place) = (Files(find, kind), path.display());
        let fault = |what: String| crate::Error::new(kind, what).at(&place);
        let model = files.json(MODEL)?;
        let family = model.as_ref().map(|it| it.get::<String>("model_type")).transpose()?.flatten();
        match family.as_deref() {
            Some("CrossEncoder") => return Ok(None),
            Some("SentenceTransformer") | None => {}
            Some(other) => return Err(fault(format!("a `{other}` is not supported"))),
        }
        let listed: Vec<Listed> = serde_json::from_str(&crate::text::read(&path, kind)?)
            .map_err(|cause| fault(format!("it is no list of modules: {cause}")))?;
        let classes = Vec::from_iter(listed.iter().map(|Listed { class, .. }| {
            let own =
                class.strip_prefix("sentence_transformers.").and_then(|it| it.rsplit('.').next());
            own.unwrap_or(class)
        }));
        if !classes.starts_with(&["Transformer", "Pooling"]) || !listed[0].path.is_empty() {
            let found = crate::wording::some_of(&classes, ", ");
            return Err(fault(format!(
                "the modules must begin with a Transformer in the model's own folder and a Pooling, but are {found}"
            )));
        }
        let mut modules = pooling(&files.config(&listed[1])?)?;
        for (module, class) in listed.iter().zip(classes).skip(2) {
            match class {
                _ if modules.head.is_some() => {
                    return Err(fault(format!("no module can follow `{HEAD}`")));
                }
                "Dense" if module.path == HEAD => {
                    modules.head = Some(files.dense(module, &modules)?)
                }
                "Dense" if modules.dense().count() < MOST_DENSE => {
                    modules.stages.push(AfterPooling::Dense(files.dense(module, &modules)?))
                }
                "Normalize" => modules.stages.push(AfterPooling::Normalize),
                other => {
                    return Err(fault(format!(
                        "the module `{other}` is not supported; Normalize and up to {MOST_DENSE} Dense are"
                    )));
                }
            }
        }
        files.json(BODY)?.map(|json| modules.take_body(&json)).transpose()?;
        model.map(|json| modules.take_model(&json)).transpose()?;
        Ok(Some(modules))
    }

    fn take_body(&mut self, json: &Json) -> Result<()> {
        refuse(
            json,
            &[
                "query_length",
                "document_length",
                "query_expansion",
                "processing_kwargs",
                "config_args",
                "config_kwargs",
            ],
        )?;
        if json.object("modality_config")?.is_some_and(|all| all.is_set("message")) {
            return Err(json.error(
                "it puts texts into a chat template, which candle-tune does not do for embeddings",
            ));
        }
        (self.max_length, self.lowercases) =
            (json.get("max_seq_length")?, json.is_set("do_lower_case"));
        Ok(())
    }

    fn take_model(&mut self, json: &Json) -> Result<()> {
        if let Some(prompts) = json.object("prompts")? {
            for name in prompts.fields.keys() {
                self.prompts.insert(name.clone(), prompts.get_or(name, String::new())?);
            }
        }
        (self.default_prompt, self.truncate_dim) =
            (json.get("default_prompt_name")?, json.get("truncate_dim")?);
        Ok(())
    }
}

fn refuse(json: &Json, keys: &[&str]) -> Result<()> {
    let Some(key) = keys.iter().find(|key| json.is_set(key)) else { return Ok(()) };
    Err(json.error(format!("`{key}` is set, and candle-tune does not support it")))
}

fn pooling(json: &Json) -> Result<Modules> {
    let by_name = |name: String| {
        let mode = MODES.iter().find(|mode| mode.1 == name).map(|mode| mode.0);
        mode.ok_or_else(|| json.error(format!("there is no `pooling_mode` `{name}`")))
    };
    let mut modes =
        json.list("pooling_mode")?.into_iter().map(by_name).collect::<Result<Vec<_>>>()?;
    if modes.is_empty() {
        modes.extend(MODES.iter().filter(|mode| json.is_set(mode.2)).map(|mode| mode.0));
    }
    let width = json.get("embedding_dimension")?;
    let width = width.map_or_else(|| json.require::<u16>("word_embedding_dimension"), Ok)?;
    let plain = Modules::pooling_by(PoolingMode::Mean, width.into());
    let pooling = if modes.is_empty() { plain.pooling.clone() } else { modes };
    Ok(Modules { pooling, pools_prompt: json.get_or("include_prompt", true)?, ..plain })
}

impl Files<'_> {
    fn json(&self, name: &str) -> Result<Option<Json>> {
        self.0(name)?.map(|path| Json::read(&path, self.1)).transpose()
    }

    /// The first of these files that the module has.
    fn of(&self, Listed { path, .. }: &Listed, names: &[&str]) -> Result<PathBuf> {
        ensure!(stays_inside(path), Model, "the module `{path}` lies outside the model's folder");
        let found = names.iter().find_map(|name| self.0(&format!("{path}/{name}")).transpose());
        found.ok_or_else(|| {
            error!(Model, "{LIST} lists `{path}`, but there is no {path}/{}", names[0])
        })?
    }

    fn config(&self, module: &Listed) -> Result<Json> {
        Json::read(&self.of(module, &["config.json"])?, self.1)
    }

    /// The layer after those of `before`.
    fn dense(&self, module: &Listed, before: &Modules) -> Result<Arc<Dense>> {
        let json = self.config(module)?;
        refuse(&json, &["use_residual"])?;
        for key in ["module_input_name", "module_output_name"] {
            if json.get::<String>(key)?.is_some_and(|name| name != "sentence_embedding") {
                return Err(json.error(format!("`{key}` must be sentence_embedding")));
            }
        }
        let class = json.get_or("activation_function", "Tanh".to_owned())?;
        let known =
            ACTIVATIONS.iter().find(|it| it.1.rsplit('.').next() == class.rsplit('.').next());
        let known = known
            .ok_or_else(|| json.error(format!("the activation `{class}` is not supported")))?;

        let (rows, cols) = (json.require::<usize>("out_features")?, before.dimension());
        let path = self.of(module, &["model.safetensors", "pytorch_model.bin"])?;
        let file = TensorFile::open(&path, self.1)?;
        let read = |name: &str, shape: &[usize]| match file.shape(name) {
            Some(found) if found != shape || shape.contains(&0) => Err(file
                .fault(name, &format!("has shape {found:?}, but the modules call for {shape:?}"))),
            _ => file.read(name),
        };
        let bias = json.get_or("bias", true)?.then(|| read("linear.bias", &[rows])).transpose()?;
        let weight = Matrix::new(read("linear.weight", &[rows, cols])?, rows, cols).into();
        Ok(Dense { weight, bias: bias.map(|bias| bias.to_f32()), activation: known.0 }.into())
    }
}
