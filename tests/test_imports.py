from graphlib import TopologicalSorter

import grimp


def test_no_module_imports_itself_by_way_of_others():
    """Imports inside functions and for annotations count. A CycleError names the modules."""
    graph = grimp.build_graph("gradviz", cache_dir=None)
    TopologicalSorter(
        {each: graph.find_modules_directly_imported_by(each) for each in graph.modules}
    ).prepare()
