// The form fields for readings. Names from the model are inserted as text, never as markup.

export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Reads a number as people type it, with a decimal comma, a per cent sign or a typographic minus. Empty is NaN.
function numberOf(typed) {
  const text = typed.normalize("NFKC").trim().replace(/[−–]/g, "-");
  if (!text) return NaN;
  const [, digits, percent] = /^([+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d+)?)\s*(%?)$/i.exec(text) ?? [];
  const value = Number(digits?.replace(",", ".")) / (percent ? 100 : 1);
  if (!Number.isFinite(Math.fround(value))) throw new Error("This is not a number. Write one such as 0.62, 62% or -3.");
  if (/^[+-]?[1-9]\d{0,2},\d{3}$/.test(digits)) {
    throw new Error(`Write ${digits.replace(",", "")} or ${digits.replace(",", ".")}, since the comma could mean either.`);
  }
  return value;
}

function control(source, at) {
  if (source.states && at === 0) {
    return make("select", {}, new Option("(missing)", ""), ...source.states.map((name, code) => new Option(name, code)));
  }
  // A field of the type "number" silently drops whatever character it does not expect.
  const placeholder = `e.g. ${Number((source.example[at] ?? 0).toPrecision(3))}`;
  return make("input", { type: "text", autocomplete: "off", spellcheck: false, placeholder });
}

export function fieldsOf(source) {
  const labels = source.fields.map((field, at) => {
    const input = Object.assign(control(source, at), { ariaLabel: `${source.name} ${field}` });
    return make("label", {}, field === source.name ? "" : String(field), input, make("small", { role: "alert" }));
  });
  return make("fieldset", {}, make("legend", {}, source.name), ...labels, make("output", {}));
}

// Returns one source's numbers. A field that cannot be parsed gives null, and shows the reason.
export function readingsIn(fields) {
  return [...fields.querySelectorAll("input, select")].map((input) => {
    let value = null, problem = "";
    try {
      value = numberOf(input.value);
    } catch (error) {
      problem = error.message;
    }
    input.nextElementSibling.textContent = problem;
    input.ariaInvalid = String(value === null);
    return value;
  });
}
