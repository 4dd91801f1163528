"""Generates random valid specs and their data from a seed."""

# ruff: noqa: E501  (one template per line)
import random
from collections import defaultdict

SPEC_HEADER = """\
data: {t: t.csv}
plates: {k: 2, j: {like: k}, G: [a, b, c, empty], H: [p, q], three: 3}
nodes:
"""
INDEX_EXPRESSIONS = {
    "G": ["g", "g", "g", "'b'", "where(x > 0, 'a', 'c')"],
    "H": ["h", "h", "'q'"],
    "k": ["site", "site", "2"],
}
# Placeholders: R is any real, P is positive, and U is in (0, 1).
FAMILIES = {
    "real": [
        *["normal({R}, {P})"] * 4,
        "student_t(2 + {P}, {R}, {P})",
        "cauchy({R}, {P})",
        "laplace({R}, {P})",
        "logistic({R}, {P})",
        "gennorm({R}, {P}, 1 + {U})",
        "huber({R}, {P}, {P})",
        "skewnormal({R}, {P}, {R})",
        "splitnormal({R}, {P}, {P})",
        "mixture([0.3, 0.7], [normal({R}, {P}), cauchy({R}, {P})])",
    ],
    "positive": [
        *["gamma(1 + {P}, {P})", "exponential({P})", "lognormal({R} / 4, {U})"] * 3,
        "halfnormal({P})",
        "halfcauchy({P})",
        "halfstudent_t(3, {P})",
        "invgamma(2 + {P}, {P})",
        "chi2(1 + {P})",
        "scaled_inv_chi2(3 + {P}, {P})",
        "weibull(1 + {U}, {P})",
        "pareto(0.05, 1 + {P})",
        "loguniform(0.05, 4 + {P})",
        "powerlaw({R} / 4, 0.05, 4 + {P})",
    ],
    "unit": ["beta(2, 2)", "beta(1, 3)", "uniform(0, 1)"],
    "flag": ["bernoulli({U})", "bernoulli({U})", "bernoulli(logit={R})"],
    "count": [
        *["binomial(3, {U})", "poisson({P})"] * 2,
        "binomial(3, logit={R})",
        "betabinomial(3, {P}, {P})",
        "poisson(log={R} / 4)",
        "negbinomial({P}, {P})",
        "discrete_uniform(0, 3)",
    ],
}
COLUMNS = {"real": "y", "positive": "w", "unit": "f", "flag": "b", "count": "n"}
# Each entry has a latent's kind, its priors, and its children, in which `@` is replaced by the latent.
CONJUGATE_PAIRS = [
    ("unit", FAMILIES["unit"], [("flag", "bernoulli(@)"), ("count", "binomial(3, @)")]),
    (
        "positive",
        ["gamma(1 + {P}, {P})", "exponential({P})"],
        [("count", "poisson(e * @)"), ("positive", "exponential(@)"), ("positive", "gamma(2, @ * {P})")],
    ),
]
UNTRUNCATED_FAMILIES = ("mixture", "skewnormal", "betabinomial", "bernoulli")


def generate_model(seed):
    """Return the YAML text of the spec for `seed`, and the CSV text of its table `t`."""
    rng = random.Random(seed)
    return _SpecGenerator(rng).generate_spec(), _generate_table(rng, rng.choice([4, 5, 5, 5, 6, 70]))


def _generate_table(rng, row_count):
    lines = ["x,e,g,h,site,limit,y,w,f,b,n,y_gap,w_gap,f_gap,b_gap,n_gap"]
    for row in range(row_count):
        group = "aab"[row] if row < 3 else rng.choice("abc")
        supergroup = "pq"[group != "a"]
        covariates = [
            rng.uniform(-2, 2),
            rng.uniform(0.4, 1.5),
            group,
            supergroup,
            1 + (row % 3 == 1),
            int(row % 4 == 2),
        ]
        observations = [
            rng.uniform(-2, 2),
            rng.uniform(0.3, 3),
            rng.uniform(0.1, 0.9),
            row % 2,
            rng.randint(0, 3),
        ]
        incomplete_observations = [
            "" if row % 4 == 1 or (row % 4 == 0 and rng.random() < 0.3) else cell for cell in observations
        ]
        lines.append(
            ",".join(
                f"{cell:.3f}" if isinstance(cell, float) else str(cell)
                for cell in covariates + observations + incomplete_observations
            )
        )
    return "\n".join(lines) + "\n"


class _SpecGenerator:
    def __init__(self, rng):
        self.rng = rng
        self.lines = []
        self.nodes_by_kind = defaultdict(list)  # lists of (name, plate)
        self.unused_names = set()
        self.is_mostly_normal = self.draw_bernoulli(0.5)
        self.truncation_rate = 0.04 if self.is_mostly_normal else 0.15  # also the censoring rate
        # The probability of an expression that makes a rewrite inapplicable.
        self.irregular_rate = rng.choice([0.0, 0.0, 0.1] if self.is_mostly_normal else [0.0, 0.1, 0.3])

    def generate_spec(self):
        self.add_scalar_node("real", None)
        self.add_scalar_node("positive", None)
        generators = [self.add_latent] * 6 + [self.add_markov_chain, self.add_latent_vector] * 2
        generators += [
            self.add_conjugate,
            self.add_conjugate,
            self.add_categorical,
            self.add_deterministic,
            self.add_random_observed,
        ]
        for _ in range(self.rng.randint(1, 4)):
            self.rng.choice(generators)()
            self.observe_last_real()
        for _ in range(self.rng.randint(1, 3)):
            self.add_random_observed()
        return SPEC_HEADER + "".join(self.lines)

    def observe_last_real(self):
        name, node_plate = self.nodes_by_kind["real"][-1]
        if node_plate == "t" and name in self.unused_names and self.draw_bernoulli(0.7):
            self.unused_names.discard(name)
            self.add_observed("real", f"normal({self.rng.choice(['', 'e * ', '{R} + '])}{name}, {{P}})")

    def draw_bernoulli(self, probability):
        return self.rng.random() < probability

    @property
    def next_name(self):
        return f"v{len(self.lines)}"

    def add_node(self, kind, node_plate, **keys):
        name = self.next_name
        entries = (
            f'{key}: "{value}"' if key != "plate" else f"plate: {value}"
            for key, value in keys.items()
            if value is not None
        )
        self.lines.append(f"  {name}: {{{', '.join(entries)}}}\n")
        self.nodes_by_kind[kind].append((name, node_plate))
        if "observed" not in keys:
            self.unused_names.add(name)
        return name

    def fill_template(self, template, plate):
        generators = {"R": self.generate_real, "P": self.generate_positive, "U": self.generate_probability}
        prefix, *segments = template.split("{")
        return prefix + "".join(f"({generators[segment[0]](plate)}){segment[2:]}" for segment in segments)

    def add_latent(self):
        kind = self.rng.choice(["real"] * 4 + ["flag", "flag", "positive", "positive", "unit", "count"])
        self.add_scalar_node(kind, self.rng.choice(["t", "t", "t", "G", "G", "H", "k", None]))

    def choose_family(self, kind):
        use_normal = kind == "real" and self.is_mostly_normal and self.draw_bernoulli(0.95)
        return FAMILIES[kind][0] if use_normal else self.rng.choice(FAMILIES[kind])

    def add_conjugate(self):
        kind, priors, children = self.rng.choice(CONJUGATE_PAIRS)
        plate = self.rng.choice(["t", "G", "G", "H"])
        name = self.add_node(
            kind, plate, plate=plate, dist=self.fill_template(self.rng.choice(priors), plate)
        )
        self.unused_names.discard(name)
        reference = name if plate == "t" else f"{name}[{self.rng.choice(INDEX_EXPRESSIONS[plate])}]"
        for child_kind, template in self.rng.sample(children, self.rng.randint(1, 2)):
            self.add_observed(child_kind, template.replace("@", reference))

    def add_scalar_node(self, kind, plate):
        dist = self.fill_template(self.choose_family(kind), plate)
        keys = self.generate_bounds(kind, dist, plate)
        if plate == "k" and kind == "real" and self.draw_bernoulli(0.3):
            dist, keys = self.fill_template("normal({R}, {P})", None), {"ordered": "k"}
        if self.draw_bernoulli(0.08):
            keys["marginalise"] = "false"
        self.add_node(kind, plate, plate=plate, dist=dist, **keys)

    def generate_bounds(self, kind, dist, plate):
        if (
            kind == "unit"
            or dist.startswith(UNTRUNCATED_FAMILIES)
            or not self.draw_bernoulli(self.truncation_rate)
        ):
            return {}
        if kind == "count":
            return {"upper": 3}
        lower = self.fill_template("-2 - {P}", plate) if kind == "real" else 0.1
        upper = self.fill_template("3 + {P}", plate)
        return self.rng.choice([{"lower": lower}, {"upper": upper}, {"lower": lower, "upper": upper}])

    def add_random_observed(self):
        if self.draw_bernoulli(0.08):
            return self.add_observed_vector()
        real_kinds = ["real"] * (30 if self.is_mostly_normal else 4)
        kind = self.rng.choice([*real_kinds, "positive", "flag", "count", "count", "unit"])
        return self.add_observed(kind, "beta({P}, {P})" if kind == "unit" else self.choose_family(kind))

    def add_observed(self, kind, template):
        dist = self.fill_template(template, "t")
        keys = self.generate_bounds(kind, dist, "t")
        if not dist.startswith(UNTRUNCATED_FAMILIES) and self.draw_bernoulli(self.truncation_rate):
            keys[self.rng.choice(["is_upper_limit", "is_lower_limit"])] = "limit"
        elif self.draw_bernoulli(0.08):
            keys["when"] = "index(t) > 1"
            return self.add_node(kind, "t", dist=dist, observed=COLUMNS[kind], **keys)
        column = COLUMNS[kind] + self.rng.choice(["", "", "_gap"])
        return self.add_node(kind, "t", dist=dist, observed=column, **keys)

    def add_observed_vector(self):
        templates = [
            ("mvnormal(stack([{R}, {R}], k), stack([[1 + {P}, 0.5], [0.5, 1]], k, k), over=k)", "stack([x, y], k)"),
            ("mvstudent_t(4, stack([{R}, {R}], k), diag({P}, k), over=k)", "stack([x, y], k)"),
            ("categorical(logit=stack([{R}, 0], k), over=k)", "site"),
        ]  # fmt: skip
        for name, _ in self.nodes_by_kind["shares"]:
            templates += 3 * [
                (f"categorical({name}[h, :], over=k)", "site"),
                (f"multinomial(3, {name}[h, :], over=k)", "stack([n, 3 - n], k)"),
            ]
        template, observation = self.rng.choice(templates)
        self.add_node("unread", "t", dist=self.fill_template(template, "t"), observed=observation)

    def add_markov_chain(self):
        name, within_argument = self.next_name, self.rng.choice(["", "", ", within=h", ", within=g"])
        lag = f"shift({name}, t, fill=0{within_argument})"
        kind, template, initial_dist = self.rng.choice(
            [
                *[("real", f"normal({{U}} * {lag} + {{R}}, {{P}})", None)] * 3,
                ("real", f"normal(shift({name}, t{within_argument}), {{P}})", "normal({R}, 2)"),
                ("real", f"normal(0.6 * {lag} - 0.3 * shift({name}, t, by=2, fill=1{within_argument}), {{P}})", None),
                ("real", f"student_t(4, tanh({lag}), {{P}})", None),
                ("flag", f"bernoulli(where({lag}, {{U}}, {{U}}))", None),
                ("flag", f"bernoulli(logit={{R}} + shift({name}, t{within_argument}))", "bernoulli({U})"),
                ("label", f"categorical(logit=stack([shift({name}, t) == 1, {{R}}], k), over=k)", "categorical([0.3, 0.7], over=k)"),
            ]
        )  # fmt: skip
        observation = COLUMNS[kind] + "_gap" if kind != "label" and self.draw_bernoulli(0.2) else None
        initial_dist = initial_dist and self.fill_template(initial_dist, "t")
        self.add_node(
            kind,
            "t",
            plate="t",
            dist=self.fill_template(template, "t"),
            first=initial_dist,
            observed=observation,
        )

    def add_latent_vector(self):
        kernel = self.rng.choice(["matern12", "matern32", "matern52", "rbf"])
        kind, node_plate, plate, template = self.rng.choice(
            [
                ("real", "t", "t", f"mvnormal({{R}}, {kernel}(x, {{P}}) + diag(0.1, t), over=t)"),
                ("pair", "G", "[G, k]", "mvnormal({R}, stack([[1 + {P}, 0.5], [0.5, 1]], k, k), over=k)"),
                ("pair", "G", "[G, k]", "normal({R}, {P})"),
                ("shares", "H", "[H, k]", "dirichlet(1 + {P}, over=k)"),
            ]
        )
        self.add_node(kind, node_plate, plate=plate, dist=self.fill_template(template, None))
        if kind == "shares":
            self.add_observed_vector()

    def add_categorical(self):
        plate = self.rng.choice(["t", "t", "G", None])
        dist = self.fill_template("categorical(logit=stack([{R}, 0], k), over=k)", plate)
        self.add_node("label", plate, plate=plate, dist=dist)

    def add_deterministic(self):
        self.add_node("real", "t", plate="t", value=self.generate_real("t"))

    def choose_reference(self, kinds, plate):
        """Return an expression on `plate`, or a scalar, for a node of `kinds`, preferring unused nodes."""
        candidates = [node for kind in kinds for node in self.nodes_by_kind[kind]]
        if not self.draw_bernoulli(self.irregular_rate):
            candidates = [
                (name, node_plate)
                for name, node_plate in candidates
                if plate == "t" or node_plate in (None, plate)
            ]
        if not candidates:
            return None
        name, node_plate = self.rng.choices(
            candidates,
            [20 if name in self.unused_names and node_plate else 1 for name, node_plate in candidates],
        )[0]
        if plate == "t":
            self.unused_names.discard(name)
        if node_plate is None:
            return name
        if plate not in ("t", node_plate) or self.draw_bernoulli(self.irregular_rate / 2):
            return f"{self.rng.choice(['mean', 'max', 'min'])}({name}, {node_plate})"
        if node_plate != plate:
            indices = [
                self.rng.choice(INDEX_EXPRESSIONS[node_plate]),
                *(
                    label_node
                    for label_node, label_plate in self.get_categoricals(node_plate)
                    if label_plate in ("t", None)
                ),
            ]
            return f"{name}[{self.rng.choice(indices)}]"
        if self.draw_bernoulli(self.irregular_rate):
            return self.rng.choice([f"roll({name}, {node_plate})", f"shift({name}, {node_plate}, fill=0.5)"])
        return name

    def get_categoricals(self, plate):
        return self.nodes_by_kind["label"] if plate == "k" else []

    def generate_condition(self, plate):
        candidates = [
            (name, node_plate)
            for name, node_plate in self.nodes_by_kind["label"]
            if node_plate in (None, plate) or plate == "t"
        ]
        if candidates and self.draw_bernoulli(0.6):
            name, node_plate = self.rng.choice(candidates)
            return f"{name}{'' if node_plate in (None, plate) else '[g]'} == 1"
        data_condition = (
            self.rng.choice(["x > 0", "h == 'p'", "x < 1 and not limit"]) if plate == "t" else "1"
        )
        return self.choose_reference(["flag"], plate) or data_condition

    def generate_real(self, plate):
        return " + ".join(self.generate_term(plate) for _ in range(self.rng.choice([1, 1, 2, 2, 3])))

    def generate_term(self, plate):
        if plate == "t" and self.nodes_by_kind["pair"] and self.draw_bernoulli(0.5):
            name, _ = self.rng.choice(self.nodes_by_kind["pair"])
            return self.rng.choice([f"sum({name}[g, :] * stack([1, x], k), k)", f"{name}[g, site]"])
        kinds = ["real"] if self.draw_bernoulli(0.8) else ["flag", "count", "unit", "positive"]
        value = self.choose_reference(kinds, plate) or f"{self.rng.uniform(-1, 1):.2f}"
        templates = ["{}", "{}", "-0.7 * {}", "{} / 2"] + ["x * {}", "({} - x) / e"] * (plate == "t")
        if self.draw_bernoulli(self.irregular_rate):
            templates = ["sin({})", "tanh({})^2", "atan({})", "softplus({})", "erf({})", "hypot({}, 1)"]
            templates += ["logaddexp({}, 0)", "normal_cdf({})", "log1p(({})^2)"]
            if plate == "t":
                templates += [
                    "cumsum(e * {}, t) / size(t)",
                    "mean(e * {}, t, within=g)",
                    "logsumexp(e * {}, t)",
                ]
                templates += [
                    "sd(x + {}, t)",
                    "softmax(x * {}, t)",
                    "maximum({}, x)",
                    "sum(x * {}, t) / size(t)",
                ]
        term = self.rng.choice(templates).format(value)
        if self.draw_bernoulli(0.2):
            return f"where({self.generate_condition(plate)}, {term}, {self.generate_term(plate)})"
        return f"{self.generate_probability(plate)} * {term}" if self.draw_bernoulli(0.1) else term

    def generate_positive(self, plate):
        if self.draw_bernoulli(self.irregular_rate):
            return f"exp(tanh({self.generate_real(plate)}))"
        value = self.choose_reference(["positive"], plate) or "1.3"
        templates = ["{}", "{}", "2 * {}", "0.8"] + ["e", "e * {}", "hypot(e, {})"] * (plate == "t")
        term = self.rng.choice(templates).format(value)
        return f"where({self.generate_condition(plate)}, {term}, 1.5)" if self.draw_bernoulli(0.15) else term

    def generate_probability(self, plate):
        if self.draw_bernoulli(self.irregular_rate):
            return f"sigmoid({self.generate_real(plate)})"
        return self.choose_reference(["unit"], plate) or self.rng.choice(["0.4", "0.75"])
