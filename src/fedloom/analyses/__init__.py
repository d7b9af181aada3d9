"""The built-in analyses, which use only what a user's can. Each equals the same fit on the pooled rows."""

BUILT_IN = {
    "cox": "fedloom.analyses.cox:Cox",
    "glm": "fedloom.analyses.glm:Glm",
    "kaplan_meier": "fedloom.analyses.kaplan_meier:KaplanMeier",
}
