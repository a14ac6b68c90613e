from search.outputs.score_formats import Layout, format_latex, format_markdown


def test_user_text_is_escaped():
    layout = Layout(["a", "b", "c"], [["[x]|<b>", "5%\n&", r"\input{y}"]], [], [])
    assert r"| \[x\]\|\<b\> | 5% \& | \\input{y} |" in format_markdown(layout)
    latex = r"{[}x{]}\textbar{}\textless{}b\textgreater{} & 5\% \& & \textbackslash{}input\{y\} \\"
    assert latex in format_latex(layout)
