from dataclasses import field, make_dataclass

import jax

from jspikeslab.core.pytrees import STATIC, register_pytree


def make_node_class(name):
    node_fields = [("value", float), ("mode", str, field(metadata=STATIC))]
    return register_pytree(make_dataclass(name, node_fields, frozen=True))


def test_structure_depends_on_class_and_static_fields_but_not_on_leaves():
    first_class, second_class = make_node_class("First"), make_node_class("Second")
    structure = jax.tree.structure(first_class(1.0, "a"))
    assert structure == jax.tree.structure(first_class(2.0, "a"))
    assert structure != jax.tree.structure(first_class(1.0, "b"))
    assert structure != jax.tree.structure(second_class(1.0, "a"))
    assert jax.tree.map(lambda x: 3 * x, first_class(1.0, "a")) == first_class(3.0, "a")
